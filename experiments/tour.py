# %% [markdown]
# # A tour of jaxmdp
#
# Evaluate a small reward process in three ways, sweep γ and policies on a large model, and then
# differentiate and optimise a policy. Everything runs in JAX's default float32.

# %%
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxmdp as jm

figures = Path("figures" if Path.cwd().name == "experiments" else "experiments/figures")
figures.mkdir(parents=True, exist_ok=True)


def show(name, numbers, decimals=2):
    print(f"  {name:<18}" + "".join(f"{number:9.{decimals}f}" for number in numbers))


# %% [markdown]
# ## Returns
#
# The Mars rover wanders along seven states. The first pays 1 and the last pays 10.

# %%
rover = jm.examples.mars_rover()

print("Returns of three paths of the Mars rover, at γ = 0.5")
for path in [[3, 4, 5, 6], [3, 3, 4, 3], [3, 2, 1, 0]]:
    print(f"  {path}: {jm.discounted_return(rover.rewards[np.array(path)], 0.5):g}")

# %% [markdown]
# ## Values, three ways

# %%
key = jax.random.key(0)
sampled = jm.monte_carlo(key, rover, 0.5, episodes=2000)
solved = jm.evaluate(rover, 0.5, method="direct")
backups = {
    gamma: jm.evaluate(rover, gamma, method="iterative", history=2000) for gamma in (0.5, 0.9, 0.99)
}

print("\nValues of states 0 to 6, at γ = 0.5")
show("Monte Carlo", sampled.values)
show("± standard error", sampled.std_errors, decimals=3)
show("linear solve", solved.values)
show("backups", backups[0.5].values)

print("\nEach backup shrinks the change by γ")
for gamma, result in backups.items():
    print(f"  γ = {gamma}: {result.steps} backups, error at most {result.error_bound:.1e}")

# %% [markdown]
# ## The discount and the horizon

# %%
gammas = [0, 0.5, 0.9, 0.99]
print("\nValues along γ")
for gamma, values in zip(gammas, jm.sweep(rover, gammas), strict=True):
    show(f"γ = {gamma}", values)

exact = jm.values(rover, 0.9)
enough = jm.truncation_horizon(0.9, max_reward=10, tol=1e-3)
print(f"\nToo short a horizon is biased. At γ = 0.9, V[6] = {exact[6]:.2f}")
for horizon in (5, 20, enough):
    cut = jm.values(rover, 0.9, horizon=horizon)[6]
    print(f"  {horizon:3} steps give {cut:.2f}, short by {exact[6] - cut:.4f}")

print("\nAt γ = 1 the rover has no finite value")
try:
    jm.values(rover, 1.0)
except jm.ConvergenceError as error:
    print(f"  ConvergenceError: {error}")
capped = jm.evaluate(rover, 1.0, method="iterative", max_steps=200)
print(f"  {capped.steps} backups give V[3] = {capped.values[3]:.2f}, converged: {capped.converged}")

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
jm.plot.estimates(sampled, solved.values, ax=left).set_title("The Mars rover at γ = 0.5")
for gamma, result in backups.items():
    jm.plot.convergence(result, gamma, ax=right)
right.set_title("Backups slow down as γ nears 1")
figure.savefig(figures / "tour_rover.png")

# %% [markdown]
# ## A sweep
#
# The gammas of each policy share their work. The policies run from uniform to optimal at γ = 0.9.

# %%
garnet = jm.examples.garnet(1000, 4, branching=10)
gammas = np.linspace(0, 0.99, 256)
greed = np.linspace(0, 1, 8)
policies = greed[:, None, None] * jm.solve(garnet, 0.9).policy + (1 - greed[:, None, None]) / 4
values = jm.sweep(garnet, gammas, policies)
per_step = (1 - gammas) * (values @ garnet.initial)

print(f"\nA sweep of (policies, gammas, states) = {values.shape}")
print(f"  at γ = 0.99, a step pays {per_step[0, -1]:.3f} at random", end=" ")
print(f"and {per_step[-1, -1]:.3f} under the greediest policy")

ax = jm.plot.along_gamma(gammas, per_step.T, labels=[f"{share:.0%} greedy" for share in greed])
ax.set(title="256 gammas and 8 policies on 1,000 states", ylabel="(1 − γ) × expected return")
ax.get_legend().set(loc="upper left", bbox_to_anchor=(1, 1))
ax.figure.savefig(figures / "tour_sweep.png")

# %% [markdown]
# ## Gradients, and gradient ascent
#
# `jax.grad` gives the exact policy gradient, and `jax.vmap` repeats it for each γ. A short-sighted
# agent barely feels the distant goal. `optimize_policy` then follows the gradient to the optimum.

# %%
world = jm.examples.gridworld(["S..#....", ".#.#.##.", ".#...#X.", "...#...G"], slip=0.2)
uniform = jm.Softmax(np.zeros((world.num_states, world.num_actions)))
gradient = jax.grad(lambda policy, gamma: jm.expected_return(world, gamma, policy))
gradients = jax.vmap(gradient, (None, 0))(uniform, np.array([0.5, 0.8, 0.95])).logits

print("\nThe policy gradient of a random walk on a gridworld, at γ = 0.5, 0.8 and 0.95")
print("  its length is", *(f"{length:.1e}" for length in np.linalg.norm(gradients, axis=(1, 2))))

run = jm.optimize_policy(world, 0.95, steps=100, optimizer=optax.adam(0.2, b2=0.9))
reached = jm.expected_return(world, 0.95, run.policy)
optimum = world.initial @ jm.solve(world, 0.95).values

print("\nGradient ascent on a gridworld, at γ = 0.95")
print(f"  the return rises from {run.history[0]:.4f} to {reached:.4f}; the best is {optimum:.4f}")

figure, (left, right) = plt.subplots(1, 2, figsize=(12, 3.8), layout="constrained")
jm.plot.optimization(run, optimum=optimum, ax=left)
left.set(title="Gradient ascent with Adam", ylabel="expected return")
jm.plot.occupancy(world, jm.occupancy(world, 0.95, run.policy), run.policy, ax=right)
right.set_title("The policy it finds, and where it goes")
figure.savefig(figures / "tour_gridworld.png")

print(f"\nThe figures are in {figures}/")
