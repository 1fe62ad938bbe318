"""The best mixture of a few policies, by the simplex method in exact arithmetic.

Totals may differ by any factor, and a tiny share of a huge one may decide the answer, so no
floating-point tolerance suits them all. The program is small enough to solve in integers.
"""

from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Shaped

type PerCost = Float[np.ndarray, "C"]
type _Integers = Shaped[np.ndarray, "C+1"]

_OVERRUN = 0


class Mixture(NamedTuple):
    weights: Float[np.ndarray, "N"]
    prices: PerCost
    """What one more unit of each budget would be worth."""


class MasterProgram:
    """A program with a row for each budget, and a last one that makes the weights sum to 1.

    Its columns are the overrun of the budgets in `units`, a slack for each, and then the policies.
    Each is scaled to integers, and the inverse of the basis is `_inverse / _determinant`.
    """

    def __init__(self, budgets: PerCost, units: PerCost) -> None:
        self._budgets = [Fraction(budget) for budget in budgets]
        self._inverse = np.eye(len(budgets) + 1, dtype=int).astype(object)
        self._determinant = 1
        self._columns: list[_Integers] = []
        self._returns: list[int] = []
        self._append([0, *map(Fraction, -units), 0])
        for slack in self._inverse[:-1]:
            self._append([0, *slack])
        self._first_policy = len(self._columns)
        self._basis = list(range(1, self._first_policy + 1))

    @property
    def is_within_budgets(self) -> bool:
        return _OVERRUN not in self._basis

    def add(self, total_return: float, costs: PerCost) -> None:
        excess = [Fraction(cost) - b for cost, b in zip(costs, self._budgets, strict=True)]
        self._append([Fraction(total_return), *excess, 1])
        if len(self._columns) == self._first_policy + 1:
            self._pivot(len(excess), self._first_policy)
            if over := [c for c, amount in enumerate(excess) if amount > 0]:
                worst = max(over, key=lambda c: excess[c] / -self._columns[_OVERRUN][c])
                self._pivot(worst, _OVERRUN)

    def least_overrun(self) -> Mixture:
        """The mixture whose largest overrun is least, or the first found that has none."""
        unit = -int(min(self._columns[_OVERRUN]))
        return self._maximize([-unit] + [0] * (len(self._columns) - 1))

    def highest_return(self) -> Mixture:
        """The mixture with the largest return within the budgets, once one is within them."""
        return self._maximize(self._returns)

    def _append(self, entries: Iterable[Fraction | int]) -> None:
        exact = [Fraction(entry) for entry in entries]
        # Every denominator is a power of two, so the largest is a multiple of the rest.
        scale = max(entry.denominator for entry in exact)
        total_return, *column = (int(entry * scale) for entry in exact)
        self._returns.append(total_return)
        self._columns.append(np.array(column, object))

    def _maximize(self, coefficients: list[int]) -> Mixture:
        columns, objective = np.array(self._columns), np.array(coefficients, object)
        has_stalled = False
        while True:
            duals = objective[self._basis] @ self._inverse
            gains = objective * self._determinant - columns @ duals
            better = [j for j in range(1, len(gains)) if gains[j] > 0]
            if not better:
                break
            # Taking the first, after a step of no length, is Bland's rule against cycling.
            entering = better[0]
            if not has_stalled and entering >= self._first_policy:
                entering = max(better, key=lambda j: gains[j] // columns[j, -1])
            direction, levels = self._inverse @ columns[entering], self._inverse[:, -1]
            step, _, row = min(
                (Fraction(levels[i], direction[i]), self._basis[i], i)
                for i in range(len(levels))
                if direction[i] > 0
            )
            has_stalled = step == 0
            self._pivot(row, entering)
        weights = np.zeros(len(columns))
        weights[self._basis] = self._inverse[:, -1] * columns[self._basis, -1] / self._determinant
        prices = (duals[:-1] / self._determinant).astype(float)
        return Mixture(weights[self._first_policy :], prices)

    def _pivot(self, row: int, entering: int) -> None:
        direction, kept = self._inverse @ self._columns[entering], self._inverse[row]
        # Bareiss's division leaves no remainder.
        inverse = (direction[row] * self._inverse - np.outer(direction, kept)) // self._determinant
        inverse[row] = kept
        self._inverse = inverse if direction[row] > 0 else -inverse
        self._determinant, self._basis[row] = abs(direction[row]), entering
