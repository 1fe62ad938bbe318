"""The best mixture of a few policies, by a small linear program."""

from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float
from scipy.optimize import linprog

from jaxmdp.support.checks import ConvergenceError

PerCost: TypeAlias = Float[np.ndarray, "C"]

_FINEST = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}


class Mixture(NamedTuple):
    weights: Float[np.ndarray, "N"]
    prices: PerCost
    """What one more unit of each budget would be worth."""


def richest(returns: Float[np.ndarray, "N"], excess: Float[np.ndarray, "N C"]) -> Mixture:
    """The mixture with the largest return, of those whose costs exceed no budget."""
    return _minimize(-returns, excess, np.ones(len(returns)))


def thriftiest(excess: Float[np.ndarray, "N C"]) -> Mixture:
    """The mixture whose largest excess over a budget is least."""
    count, num_costs = excess.shape
    # The excess itself is one more variable, the last, which has no share in the mixture.
    is_overrun = np.append(np.zeros(count), 1)
    weights, prices = _minimize(
        is_overrun, np.vstack([excess, -np.ones(num_costs)]), 1 - is_overrun
    )
    return Mixture(weights[:-1], prices)


def _minimize(
    losses: Float[np.ndarray, "N"], excess: Float[np.ndarray, "N C"], shares: Float[np.ndarray, "N"]
) -> Mixture:
    """min losses · x over x ≥ 0, with excessᵀ x ≤ 0 and shares · x = 1."""
    # At γ = 1, the totals of a policy that never ends dwarf the others.
    sizes = np.abs(np.column_stack([losses, excess])).max(axis=1, initial=1)
    program = linprog(
        losses / sizes,
        A_ub=excess.T / sizes,
        b_ub=np.zeros(excess.shape[1]),
        A_eq=[shares / sizes],
        b_eq=[1],
        method="highs-ds",
        options=_FINEST,
    )
    if not program.success:
        raise ConvergenceError(
            f"No best mixture of policies was found: {program.message} The return may have no "
            "bound, or the budgets may leave no room. Use gamma < 1, or loosen them slightly."
        )
    return Mixture(np.maximum(program.x, 0) / sizes, np.maximum(-program.ineqlin.marginals, 0))
