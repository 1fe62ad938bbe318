# %% [markdown]
# # The optimal policy along γ
#
# A corridor has a small prize near the start, a larger one further on, and the largest at the end.
# The more patient the agent, the further it walks. `jm.discount_path` finds every γ at which the
# optimal policy changes, without a grid.

# %%
from itertools import pairwise
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxmdp as jm

jax.config.update("jax_enable_x64", True)
figures = Path("figures" if Path.cwd().name == "experiments" else "experiments/figures")
figures.mkdir(parents=True, exist_ok=True)

prizes = {"a": 1, "b": 3, "c": 5}
layout = ["S.....c", "a##b###"]
world = jm.examples.gridworld(layout, rewards=prizes, terminal="abc")
path = jm.discount_path(world)
intervals = list(pairwise([0, *path.breakpoints.tolist(), 1]))

print(f"The optimal policy changes {len(path.breakpoints)} times")
for gamma, (before, after) in zip(path.breakpoints, pairwise(path.actions), strict=True):
    for state in np.flatnonzero(before != after):
        old, new = (world.action_labels[actions[state]] for actions in (before, after))
        print(f"  at γ = {gamma:.6f}, cell {world.state_labels[state]} turns from {old} to {new}")

# %%
gammas = np.linspace(0, 1, 201)[:-1]
best_values = jm.sweep(world, gammas, of=lambda mdp, gamma: jm.solve(mdp, gamma).values)
shown = [0, 1, 3]

mosaic = [["curves", index] for index in range(len(intervals))]
figure, panels = plt.subplot_mosaic(mosaic, figsize=(12, 7), layout="constrained")
labels = [f"cell {world.state_labels[state]}" for state in shown]
ax = panels["curves"]
jm.plot.along_gamma(
    gammas, best_values[:, shown], breakpoints=path.breakpoints, labels=labels, ax=ax
)
ax.set_ylabel("optimal value")
for index, ((low, high), policy) in enumerate(zip(intervals, path.policies, strict=True)):
    middle = (low + high) / 2
    ax = jm.plot.values(world, jm.values(world, middle, policy), policy, ax=panels[index])
    ax.set(title=f"γ from {low:.3f} to {high:.3f}, with values at {middle:.2f}", xlabel="")
    for row, column in np.array(world.state_labels)[world.terminal]:
        ax.text(column, row + 0.36, f"pays {prizes[layout[row][column]]}", ha="center", size=9)
figure.savefig(figures / "discount_path.png")
