"""Totals that are accurate in every state, however much larger those of other states are.

A solve is accurate relative to the largest value, which one huge penalty can set. So the Bellman
equation is checked in each state against its own terms, and what is left over is solved for again.
"""

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxmdp._src.control.solve import solve
from jaxmdp._src.model import MDP
from jaxmdp._src.support.arrays import to_device
from jaxmdp._src.support.checks import ConvergenceError
from jaxmdp._src.support.types import PerAction, PerState

type Table = Float[np.ndarray, "S A"]
type Choices = Int[np.ndarray, "S"]
type _Values = Float[np.ndarray, "S"]

NOISE = 1e-13
"""What rounding may leave in a float64 sum, relative to the sizes of its terms."""
_MOST_ROUNDS = 8
_WIDEST = 1e6
"""The most that a correction's losses may exceed its gains by, for each step of the horizon."""


def paying(mdp: MDP, rewards: Table) -> MDP:
    return mdp.of(mdp.parts._replace(rewards=to_device(rewards), payoffs=None), mdp.labels)


def best_total(mdp: MDP, gamma: float, rewards: Table) -> tuple[Choices, float]:
    """The optimal actions, and a total from the start that no policy exceeds."""
    legal, estimate, left = np.asarray(mdp.action_mask), np.zeros(mdp.num_states), rewards
    for _ in range(_MOST_ROUNDS):
        solution = solve(paying(mdp, left), gamma)
        actions, estimate = np.asarray(solution.actions), estimate + np.asarray(solution.values)
        gains, noise = _advantages(mdp, gamma, rewards, estimate)
        gains = np.where(legal, np.where(abs(gains) > noise, gains, 0), -np.inf)
        if not (largest := abs(gains.max(axis=1)).max()):
            return actions, float(np.asarray(mdp.initial) @ estimate)
        # Advantages have the same optimal policies as the rewards, without their scale.
        left = np.maximum(gains, -_WIDEST * largest / max(1 - gamma, 1 / _WIDEST)) * legal
    raise uncertified("the best policy at the budgets' prices is lost in rounding")


def uncertified(reason: str) -> ConvergenceError:
    return ConvergenceError(
        f"The constrained optimum cannot be certified: {reason}. If a huge reward or cost stands "
        "for a forbidden action, mask the action instead. Otherwise use a smaller gamma."
    )


def least_size(table: Table) -> float:
    """The smallest magnitude that is not 0, or 1 if there is none."""
    return float(abs(table[table != 0]).min()) if table.any() else 1.0


def _advantages(mdp: MDP, gamma: float, rewards: Table, estimate: _Values) -> tuple[Table, Table]:
    """r + γPV − V, and how much of it may be rounding."""
    ahead, sizes, sums = map(np.asarray, _expectations(mdp, estimate))
    here = estimate[:, None]
    # As in the solves, what a row lacks of 1 stays where it is.
    gains = rewards - (1 - gamma) * here + gamma * (ahead - sums * here)
    return gains, NOISE * (abs(rewards) + sizes + abs(here) + least_size(rewards))


@jax.jit
def _expectations(mdp: MDP, estimate: PerState) -> tuple[PerAction, ...]:
    return tuple(map(mdp.kernel.expect, (estimate, abs(estimate), jax.numpy.ones_like(estimate))))
