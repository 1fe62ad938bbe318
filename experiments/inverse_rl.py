# %% [markdown]
# # Inverse reinforcement learning with a reward network
#
# An expert crosses a grid with mud (m), a pit (X) and a goal (G). Maximum-causal-entropy IRL
# (Ziebart, 2010) finds the rewards under which the soft optimal policy makes the expert's actions
# likeliest. A network sees only what kind of cell it is on, so it can be tried on a second map.

# %%
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxmdp as jm

jax.config.update("jax_enable_x64", True)
figures = Path("figures" if Path.cwd().name == "experiments" else "experiments/figures")
figures.mkdir(parents=True, exist_ok=True)

gamma, kinds, true_rewards = 0.95, ".mXG", np.array([-2.0, -5.0, -30.0, 5.0])


def world(*rows):
    """The model, in which a terminal cell pays on arrival, and each cell's kind as one-hot."""
    grid = jm.examples.gridworld(rows, rewards={"m": 0}, slip=0.1)
    features = np.array([[cell == kind for kind in kinds] for cell in "".join(rows)], float)
    return grid.replace(rewards=features @ true_rewards, terminal_rewards="on_arrival"), features


def soft_solution(mdp, rewards):
    return jm.solve(mdp.replace(rewards=rewards), gamma, temperature=1.0)


def network(params, features):
    return 5 * jnp.tanh(features @ params["hidden"]) @ params["output"]


seen = mdp, features = world("..m...", "..m.X.", "..mm..", ".....m", ".X.m.G")
unseen = world("G.m...", ".mm.X.", "...m..", ".X.m..", "......")
expert = soft_solution(mdp, features @ true_rewards)
shown = jm.trajectories(jax.random.key(0), mdp, expert.policy, steps=5000)
shares = np.zeros(expert.policy.shape)
np.add.at(shares, (shown.states, shown.actions), 1 / 5000)

# %%
optimizer = optax.adam(0.05)


def loss(params):
    return -(shares * soft_solution(mdp, network(params, features)).log_policy).sum()


@jax.jit
def improve(params, state):
    value, gradient = jax.value_and_grad(loss)(params)
    updates, state = optimizer.update(gradient, state)
    return optax.apply_updates(params, updates), state, value


params = {"hidden": np.random.default_rng(0).normal(size=(4, 16)), "output": np.zeros(16)}
state, losses = optimizer.init(params), []
for _ in range(300):
    params, state, value = improve(params, state)
    losses.append(value)

floor = -(shares * expert.log_policy).sum()
print(f"Loss for each action: {losses[0]:.4f} at first, {losses[-1]:.4f} at last, {floor:.4f} true")
learned = np.asarray(network(params, np.eye(4)))
# Adding c to every step and γc / (1 − γ) to every end changes no policy, so c cannot be learned.
print(f"Mud costs {learned[0] - learned[1]:.2f} more than floor, and in truth 3")

# %%
figure, panels = plt.subplots(1, 3, figsize=(14, 4), layout="constrained")
jm.plot.optimization(losses, ax=panels[0]).set_ylabel("negative log-likelihood")
panels[0].axhline(floor, color="0.3", linestyle="--", linewidth=1)
for name, (mdp, features), ax in zip(("seen", "unseen"), (seen, unseen), panels[1:], strict=True):
    truth, imitation = (soft_solution(mdp, features @ each) for each in (true_rewards, learned))
    earned = [jm.expected_return(mdp, gamma, each.policy) for each in (truth, imitation)]
    print(f"True return on the {name} map: expert {earned[0]:.2f}, learner {earned[1]:.2f}")
    jm.plot.values(mdp, imitation.values, imitation.policy, ax=ax).set_title(f"Learned, {name} map")
figure.savefig(figures / "inverse_rl.png")
