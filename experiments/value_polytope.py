# %% [markdown]
# # The value polytope
#
# The values (V[0], V[1]) of all policies of a two-state MDP fill a polygon. Its corners are the
# deterministic policies, where a softmax's gradient vanishes, so plain ascent stalls near them.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxmdp as jm

figures = Path("figures" if Path.cwd().name == "experiments" else "experiments/figures")
figures.mkdir(parents=True, exist_ok=True)

gamma = 0.7
mdp = jm.MDP([[[0.95, 0.05], [0.3, 0.7]], [[0.6, 0.4], [0.05, 0.95]]], [[0.5, -0.8], [-0.9, 0.3]])
best = jm.solve(mdp, gamma).values

chances = np.stack(np.meshgrid(*[np.linspace(0, 1, 41)] * 2), axis=-1)
policies = np.stack([1 - chances, chances], axis=-1)
polytope = jm.sweep(mdp, [gamma], policies.reshape(-1, 2, 2)).reshape(chances.shape)

# %% [markdown]
# Three optimisers start from the same poor policy, and record its values as they go.

# %%
start = np.log([[0.1, 0.9], [0.99, 0.01]])
methods = {
    "plain": {"optimizer": optax.sgd(1.0)},
    "Adam": {"optimizer": optax.adam(0.1)},
    "natural": {"optimizer": optax.sgd(0.1), "natural": True},
}


def record(policy):
    return jm.values(mdp, gamma, policy)


paths = {
    name: jm.optimize_policy(mdp, gamma, steps=500, params=start, record=record, **options).records
    for name, options in methods.items()
}

print(f"V* = ({best[0]:.3f}, {best[1]:.3f}). Steps to come within 0.05 of it:")
for name, path in paths.items():
    is_close = abs(path - best).max(axis=1) < 0.05
    print(f"  {name}: {is_close.argmax() if is_close.any() else f'more than {len(path)}'}")

# %%
figure, ax = plt.subplots(figsize=(6.4, 5), layout="constrained")
# Changing the policy in one state moves the values along a straight line.
for lines in (polytope, polytope.swapaxes(0, 1)):
    ax.plot(lines[..., 0], lines[..., 1], color="0.85", linewidth=0.8)
for name, path in paths.items():
    ax.plot(*path.T, marker=".", label=name)
ax.plot(*polytope[::40, ::40].reshape(4, 2).T, "s", color="0.4", label="deterministic policies")
ax.plot(*paths["plain"][0], "o", color="black", label="start")
ax.plot(*best, "*", color="black", markersize=14, label="V*")
ax.set(
    xlabel="V[0]",
    ylabel="V[1]",
    title=f"The values of all policies, at γ = {gamma}. Each dot is a step",
)
ax.legend(fontsize="small")
figure.savefig(figures / "value_polytope.png")
