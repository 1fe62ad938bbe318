# %% [markdown]
# # Objectives beyond the return
#
# Exploration and safety are both statements about the occupancy: spread it evenly, or keep it off
# some cells.

# %%
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxmdp as jm

jax.config.update("jax_enable_x64", True)
figures = Path("figures" if Path.cwd().name == "experiments" else "experiments/figures")
figures.mkdir(parents=True, exist_ok=True)
figure, panels = plt.subplots(2, 2, figsize=(12, 7), layout="constrained")

# %% [markdown]
# ## Maximum-entropy exploration
#
# A random walk lingers in the first of three rooms.

# %%
gamma = 0.98
rooms = jm.examples.gridworld(["S..#...#..", "...#......", ".......#..", "...#...#.."])
explorer = jm.optimize_policy(
    rooms, gamma, steps=500, objective=jm.objectives.state_entropy, optimizer=optax.adam(0.1)
)
policies = {"random walk": np.full(explorer.policy.shape, 0.25), "maximum entropy": explorer.policy}

print(f"Cells covered, as exp(entropy of the occupancy), out of {rooms.num_states}")
for ax, (name, policy) in zip(panels[0], policies.items(), strict=True):
    visits = jm.state_occupancy(rooms, gamma, policy)
    covered = np.exp(jax.scipy.special.entr(visits).sum())
    print(f"  {name}: {covered:.1f}")
    jm.plot.occupancy(rooms, visits, policy, ax=ax).set_title(f"{name}: {covered:.1f} cells")

# %% [markdown]
# ## Return against budget
#
# The short ways to the goal cross mud ("m"), and each step taken from it costs 1. The multiplier of
# the constraint is the slope of the frontier.

# %%
gamma = 0.9
layout = ["S.mmm.G", "..mmm..", "...m...", "......."]
marsh = jm.examples.gridworld(layout, rewards={"G": 1, "m": 0}, slip=0.1)
is_mud = np.array([layout[row][column] == "m" for row, column in marsh.state_labels])
costs = np.broadcast_to(is_mud[:, None], (1, *marsh.rewards.shape)).astype(float)


def cost_of(policy):
    return float(is_mud @ jm.state_occupancy(marsh, gamma, policy, normalize=False))


least = cost_of(jm.solve(marsh.replace(rewards=-costs[0]), gamma).policy)
most = cost_of(jm.solve(marsh, gamma).policy)
budgets = np.append(np.geomspace(least + 0.005, most, 24), 1.2 * most)
frontier = [jm.solve_constrained(marsh, gamma, costs, [budget]) for budget in budgets]

print(f"The safest policy costs {least:.3f}, and the best one {most:.3f}")
for budget, best in zip(budgets[::6], frontier[::6], strict=True):
    print(
        f"  budget {budget:.3f}: return {best.expected_return:.4f}, "
        f"multiplier {best.multipliers[0]:.4f}"
    )

left, right = panels[1]
left.plot(budgets, [best.expected_return for best in frontier], marker=".")
left.axvline(most, color="0.4", linestyle=":", label="cost of the unconstrained optimum")
left.set(xlabel="budget of discounted steps in mud", ylabel="best return", title="The frontier")
left.legend()
tight = frontier[12].policy
jm.plot.occupancy(marsh, jm.occupancy(marsh, gamma, tight), tight, ax=right)
right.set_title(f"A budget of {budgets[12]:.2f}, with the mud outlined")
for row, column in np.array(marsh.state_labels)[is_mud]:
    right.add_patch(plt.Rectangle((column - 0.5, row - 0.5), 1, 1, fill=False, color="cyan"))
figure.savefig(figures / "exploration_and_budgets.png")
