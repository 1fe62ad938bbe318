# %% [markdown]
# # Sampled against exact
#
# On a small random model, every quantity that a sampling method estimates is also known exactly.
# So bias can be told from variance, and a learner's error can be measured at every step.

# %%
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxmdp as jm

jax.config.update("jax_enable_x64", True)
figures = Path("figures" if Path.cwd().name == "experiments" else "experiments/figures")
figures.mkdir(parents=True, exist_ok=True)

mdp, gamma = jm.examples.garnet(8, 3, 3), 0.9
random, keys = np.random.default_rng(0), jax.random.split(jax.random.key(0), 3)
policy = jm.Softmax(random.normal(size=(8, 3)))
probabilities = jm.softmax_policy(mdp, policy.logits)
values = jm.values(mdp, gamma, policy)

# %% [markdown]
# ## The policy gradient
#
# Each episode gives one estimate, Σ γ^t Â_t ∇ log π(a_t | s_t). REINFORCE takes the return for Â.
# GAE(λ) takes the λ-return less a critic's value, and this critic is wrong by about 0.3.

# %%
truth = jax.grad(jm.expected_return, 2)(mdp, gamma, policy).logits
critic = values + 0.3 * random.normal(size=8)
episodes = jm.trajectories(keys[0], mdp, policy, steps=80, batch=10_000)


@jax.jit
def bias_and_variance(run, critic, lam):
    targets = jm.returns(run.rewards, gamma, next_values=critic[run.next_states], lam=lam)
    weights = gamma ** jnp.arange(len(targets))[:, None] * (targets - critic[run.states])
    episode = jnp.arange(weights.shape[1])[None]
    sums = jnp.zeros((episode.size, 8, 3)).at[episode, run.states, run.actions].add(weights)
    estimates = sums - sums.sum(axis=2, keepdims=True) * probabilities
    return jnp.linalg.norm(estimates.mean(axis=0) - truth), estimates.var(axis=0).sum()


lams = [0.0, 0.5, 0.8, 0.95, 1.0]
errors = {f"GAE({lam:g})": bias_and_variance(episodes, critic, lam) for lam in lams}
errors["REINFORCE"] = bias_and_variance(episodes, 0 * critic, 1.0)
print(f"The exact gradient has length {np.linalg.norm(truth):.3f}")
for name, (bias, variance) in errors.items():
    noise = (variance / 10_000) ** 0.5
    print(f"  {name + ':':<11} bias {bias:.3f} (noise {noise:.3f}), variance {variance:.2f}")

# %% [markdown]
# ## Learning values
#
# TD(λ) moves each state's value towards its λ-returns after every 20 steps. Q-learning acts at
# random, and learns the optimal action values. Each runs 32 times, for 20,000 steps.

# %%
best = jm.solve(mdp, gamma).action_values


def td(key, lam):
    def learn(carry, piece):
        estimate, visits = carry
        targets = jm.returns(piece.rewards, gamma, next_values=estimate[piece.next_states], lam=lam)
        visits = visits.at[piece.states].add(1)
        changes = (targets - estimate[piece.states]) * 10 / (10 + visits[piece.states])
        estimate = estimate.at[piece.states].add(changes)
        return (estimate, visits), abs(estimate - values).max()

    stream = jm.trajectories(key, mdp, policy, steps=20_000)
    pieces = jax.tree.map(lambda field: field.reshape(-1, 20), stream)
    return jax.lax.scan(learn, (jnp.zeros(8), jnp.zeros(8)), pieces)[1]


def q_learning(key):
    def learn(carry, draw):
        (estimate, visits, state), (key, action) = carry, draw
        next_state, reward, _ = jm.step(key, mdp, state, action)
        change = reward + gamma * estimate[next_state].max() - estimate[state, action]
        estimate = estimate.at[state, action].add(change * 10 / (10 + visits[state, action]))
        return (estimate, visits.at[state, action].add(1), next_state), abs(estimate - best).max()

    moves, choices = jax.random.split(key)
    draws = jax.random.split(moves, 20_000), jax.random.randint(choices, 20_000, 0, 3)
    return jax.lax.scan(learn, (jnp.zeros((8, 3)), jnp.zeros((8, 3)), 0), draws)[1][19::20]


many_td = jax.jit(jax.vmap(td, (0, None)))
curves = {f"TD({lam:g})": many_td(jax.random.split(keys[1], 32), lam) for lam in (0.0, 0.8)}
curves["Q-learning"] = jax.jit(jax.vmap(q_learning))(jax.random.split(keys[2], 32))
print("The median of the largest error, after 200, 2,000 and 20,000 steps")
for name, runs in curves.items():
    print(f"  {name + ':':<12}", *(f"{e:.3f}" for e in np.median(runs, axis=0)[[9, 99, 999]]))

# %%
figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
for name, (bias, variance) in errors.items():
    left.errorbar(variance, bias, (variance / 10_000) ** 0.5, fmt="o", label=name)
left.set(
    xscale="log",
    xlabel="variance of one episode's gradient",
    ylabel="error of the mean ± its noise",
)
left.legend(fontsize="small")
jm.plot.optimization(curves, band=0.8, ax=right)
right.set(xscale="log", yscale="log", xlim=(1, 1000), xlabel="steps / 20", ylabel="largest error")
figure.savefig(figures / "sampled_against_exact.png")
