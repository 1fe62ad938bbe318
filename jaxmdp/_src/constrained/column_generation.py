"""The occupancy linear program, solved by column generation (Dantzig and Wolfe, 1960).

Its optimum mixes a few deterministic policies, which are the columns. A small master program finds
the best mixture of those known and a price for each cost, and `solve` finds the policy that does
best at those prices. When that one is no gain, the mixture is optimal. So transitions are never
copied, however they are stored.

The size of a total is the total of |reward| or |cost| under the same policy. Every tolerance is
relative to that, so a huge reward or cost loosens nothing unless the answer incurs it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxmdp._src.bellman.undiscounted import ending_policy
from jaxmdp._src.constrained.mixture import MasterProgram, Mixture, PerCost
from jaxmdp._src.control.solve import solve
from jaxmdp._src.evaluate.occupancy import occupancy
from jaxmdp._src.model import MDP
from jaxmdp._src.model.occupancy_policy import policy_from_occupancy
from jaxmdp._src.support.arrays import to_device
from jaxmdp._src.support.checks import ConvergenceError
from jaxmdp._src.support.types import Input

type _Table = Float[np.ndarray, "S A"]
type _Choices = Int[np.ndarray, "S"]
type _Tables = Float[np.ndarray, "1+C S A"]
"""The rewards, and then each cost."""

type _Totals = Float[np.ndarray, "1+C"]

_NOISE = 1e-13
"""What rounding may leave in a float64 sum, relative to the sizes of its terms."""
_GAP = 1e-12
"""The search ends when no policy gains more than this."""
_NEGLIGIBLE = 1e-9
"""A miss of a budget that counts as none, and a share of a mixture that may be only rounding."""
_AGREEMENT = 1e-7
"""How closely the final policy must be shown to meet the budgets and to reach the optimum."""
_ALMOST_ONE = 1 - 1e-8
_MOST_POLICIES = 5000

_ending_policy = jax.jit(ending_policy)


def with_rewards(mdp: MDP, rewards: _Table) -> MDP:
    return mdp.of(
        mdp.parts._replace(rewards=to_device(rewards), payoffs=None, own_rewards=None), mdp.labels
    )


def _least_size(table: _Table) -> float:
    """The smallest magnitude that is not 0, or 1 if there is none."""
    return float(abs(table[table != 0]).min()) if table.any() else 1.0


def _uncertified(reason: str) -> ConvergenceError:
    return ConvergenceError(
        f"The constrained optimum cannot be certified: {reason}. If a huge reward or cost stands "
        "for a forbidden action, mask the action instead. Otherwise use a smaller gamma."
    )


def count_visits(mdp: MDP, gamma: float, policy: Input, tables: _Tables) -> _Table:
    # At γ = 1, a state where the process rests is an end only if it neither pays nor costs.
    counted = with_rewards(mdp, np.abs(tables).sum(axis=0))
    return np.asarray(occupancy(counted, gamma, policy, normalize=False))


class _Column(NamedTuple):
    """A deterministic policy. In its totals and their sizes the return comes first."""

    actions: _Choices
    totals: _Totals
    sizes: _Totals
    ends: bool
    """False if it runs for ever at γ = 1, so that its totals are those of `_ALMOST_ONE`."""


@dataclass
class ColumnGeneration:
    """Call `meet_budgets`, and then `maximize`: the two phases of the simplex method."""

    mdp: MDP
    gamma: float
    tables: _Tables
    budgets: PerCost
    bar: Any
    columns: list[_Column] = field(default_factory=list)
    master: MasterProgram = field(init=False)

    def meet_budgets(self, rounding: float, positions: Int[np.ndarray, "C"]) -> None:
        """Find a mixture within the budgets, which are stretched if they miss only by rounding."""
        # The best policy for each table alone is a good beginning.
        alone = np.diag(np.append(1, -np.ones(len(self.budgets))))
        self.columns += [self._best_at(weights)[0] for weights in alone]
        nearest = self._nearest_costs(self.budgets)
        if self.master.is_within_budgets:
            return
        spent = self._nearest_costs(self.budgets + max(rounding, _NEGLIGIBLE) * abs(self.budgets))
        if not self.master.is_within_budgets:
            least = np.array([column.totals for column in self.columns[1 : len(alone)]])
            raise self._infeasible(least[:, 1:].diagonal(), nearest, positions)
        self.budgets = np.maximum(self.budgets, spent)
        self._nearest_costs(self.budgets)

    def maximize(self) -> tuple[_Table, PerCost]:
        """The optimal policy and the multipliers."""
        (weights, prices), bound = self._generate(1, self.master.highest_return)
        ceiling = bound + prices @ self.budgets
        # At γ = 1 a share that is only rounding can keep the policy from ending, so it is dropped.
        # But a tiny share of a huge total may be real, so the whole mixture is tried second.
        tidy = np.where(weights > _NEGLIGIBLE, weights, 0)
        for shares in [tidy, weights] if (tidy != weights).any() else [weights]:
            used = [self.columns[i] for i in np.flatnonzero(shares)]
            visits = np.array([self._visits_of(column.actions)[0] for column in used])
            mixed = np.tensordot(shares[shares > 0], visits, 1)
            policy = self._policy_of(mixed)
            totals = np.tensordot(
                self.tables, count_visits(self.mdp, self.gamma, policy, self.tables)
            )
            slack = np.tensordot(abs(self.tables), mixed) * self._agreement(used)
            gap, excess = ceiling - totals[0], totals[1:] - self.budgets
            is_optimal = gap <= slack[0] + _NEGLIGIBLE / _AGREEMENT * prices @ slack[1:]
            if is_optimal and (excess <= slack[1:]).all():
                return policy, prices
        pairs = zip(used, visits, strict=True)
        if self.gamma == 1 and any(self._may_rest_in(mixed, *pair) for pair in pairs):
            raise ConvergenceError(
                "No stationary policy follows the best plan found, which is to stay in a state "
                "for ever only some of the time. Use gamma < 1."
            )
        raise _uncertified(
            f"the policy found returns {totals[0]:.10g} where {ceiling:.10g} may be possible, and "
            f"spends {totals[1:].tolist()} of the budgets {self.budgets.tolist()}"
        )

    def _nearest_costs(self, budgets: PerCost) -> PerCost:
        """The costs of a mixture that is within `budgets`, or else as near as can be."""
        units = np.where(budgets != 0, abs(budgets), [_least_size(t) for t in self.tables[1:]])
        self.master = MasterProgram(budgets, units)
        for column in self.columns:
            self._add_to_master(column)
        (weights, prices), bound = self._generate(0, self.master.least_overrun)
        spent = weights @ np.array([column.totals[1:] for column in self.columns])
        sizes = weights @ np.array([column.sizes[1:] for column in self.columns])
        if bound + prices @ spent > self._agreement(self.columns) * prices @ sizes:
            raise _uncertified("rounding hides whether the budgets can be met")
        return spent

    def _generate(self, return_weight: float, mix: Callable[[], Mixture]) -> tuple[Mixture, float]:
        """Add policies until none improves on `mix()`. Also gives the best total at its prices."""
        while len(self.columns) < _MOST_POLICIES:
            mixture = mix()
            weights = np.append(return_weight, -mixture.prices)
            if not weights.any():
                return mixture, 0.0
            column, bound = self._best_at(weights)
            if not self._improves(column, mixture, weights):
                return mixture, bound
            self.columns.append(column)
            self._add_to_master(column)
        raise ConvergenceError(
            f"The optimum was not found among {_MOST_POLICIES:,} policies. Use fewer constraints."
        )

    def _add_to_master(self, column: _Column) -> None:
        # Rounding must not decide which of two policies that spend the same is within a budget.
        self.master.add(column.totals[0], (column.totals - _NOISE * column.sizes)[1:])

    def _improves(self, column: _Column, mixture: Mixture, weights: _Totals) -> bool:
        if any(np.array_equal(column.totals, known.totals) for known in self.columns):
            return False
        totals = mixture.weights @ np.array([known.totals for known in self.columns])
        sizes = mixture.weights @ np.array([known.sizes for known in self.columns])
        return bool(weights @ (column.totals - totals) > _GAP * abs(weights) @ sizes)

    def _best_at(self, weights: _Totals) -> tuple[_Column, float]:
        """The best policy for this weighted sum of the tables, and its total of that sum."""
        priced = with_rewards(self.mdp, self._priced(weights))
        best, _ = self._at_gamma(partial(solve, priced))
        return self._column(np.asarray(best.actions)), float(self.mdp.initial @ best.values)

    def _priced(self, weights: _Totals) -> _Table:
        # Where a huge reward and its price cancel, their rounding must not pass for a gain.
        doubt = _NOISE * np.tensordot(abs(weights), abs(self.tables), 1)
        return np.tensordot(weights, self.tables, 1) - doubt

    def _column(self, actions: _Choices) -> _Column:
        visits, ends = self._visits_of(actions)
        self.bar.update()
        totals, sizes = (np.tensordot(t, visits) for t in (self.tables, abs(self.tables)))
        return _Column(actions, totals, sizes, ends)

    def _visits_of(self, actions: _Choices) -> tuple[_Table, bool]:
        return self._at_gamma(lambda gamma: count_visits(self.mdp, gamma, actions, self.tables))

    def _at_gamma[T](self, function: Callable[[float], T]) -> tuple[T, bool]:
        """`function(γ)`, and whether that was finite.

        At γ = 1 a loop that pays for ever may still be worth a few turns within the budgets. With
        γ just under 1 it has huge totals, and can take a tiny share of the mixture.
        """
        try:
            return function(self.gamma), True
        except ConvergenceError:
            if self.gamma < 1:
                raise
            return function(_ALMOST_ONE), False

    def _agreement(self, columns: list[_Column]) -> float:
        """The tolerance. It is looser if a policy never ends, and so was totalled at γ < 1."""
        return _AGREEMENT * (1 if all(column.ends for column in columns) else 100)

    def _policy_of(self, visits: _Table) -> _Table:
        legal = self.mdp.action_mask
        if self.gamma == 1:
            # States where the process rests count no visits, and must not be left at random.
            is_visited = visits.any(axis=1, keepdims=True)
            busy = abs(self.tables).sum(axis=0) + is_visited
            resting = np.asarray(_ending_policy(self.mdp.kernel, busy, legal))
            is_free = is_visited | np.asarray(self.mdp.terminal)[:, None]
            visits = np.where(is_free, visits, resting[:, None] == np.arange(visits.shape[1]))
        return np.asarray(policy_from_occupancy(visits, action_mask=legal))

    def _may_rest_in(self, mixed: _Table, column: _Column, visits: _Table) -> bool:
        """Whether this policy may stay for ever, for free, in a state that the mixture leaves."""
        is_free = ~self.tables[:, np.arange(len(mixed)), column.actions].any(axis=0)
        return bool((is_free & mixed.any(axis=1) & ~visits.any(axis=1)).any())

    def _infeasible(
        self, least: PerCost, nearest: PerCost, positions: Int[np.ndarray, "C"]
    ) -> ValueError:
        if (is_over := least - self.budgets > _NEGLIGIBLE * abs(self.budgets)).any():
            c = is_over.argmax()
            return ValueError(
                f"The budgets cannot be met: budgets[{positions[c]}] is {self.budgets[c]:.8g}, "
                f"but the least that any policy spends of costs[{positions[c]}] is {least[c]:.8g}."
            )
        reached = ", ".join(f"{cost:.8g}" for cost in nearest)
        return ValueError(
            f"The budgets cannot be met together, though each can alone. For costs "
            f"{positions.tolist()}, the nearest totals that a policy reaches are [{reached}]."
        )
