"""The best policy within budgets on its discounted costs.

The occupancy linear program is solved by column generation. Its optimum mixes a few deterministic
policies: a small program finds the best mixture of those known and a price for each cost, and
`solve` finds the policy that does best at those prices. When that one is no gain, the mixture is
optimal. So transitions are never copied, however they are stored.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxmdp.control.solve import solve
from jaxmdp.evaluation.occupancy import occupancy
from jaxmdp.evaluation.problem import numerical_failure
from jaxmdp.model import MDP, read_gamma
from jaxmdp.model.policy import policy_from_occupancy
from jaxmdp.model.process import check_model, in_default_float
from jaxmdp.optimize.mixture import Mixture, PerCost, richest, thriftiest
from jaxmdp.support.arrays import as_floats, default_float, is_staged, is_traced, to_device
from jaxmdp.support.checks import ConvergenceError, check_shape, require
from jaxmdp.support.progress import progress_bar
from jaxmdp.support.summary import summarize
from jaxmdp.support.types import Input, PerAction, Scalar

_Actions: TypeAlias = Int[np.ndarray, "S"]
_Table: TypeAlias = Float[np.ndarray, "S A"]
_Tables: TypeAlias = Float[np.ndarray, "1+C S A"]
"""The rewards, and then each cost."""

_GAP = 1e-9
"""The search ends when no policy gains more than this, relative to the size of the totals."""
_AGREEMENT = 1e-6
"""How closely the final policy must reproduce the totals of its mixture."""
_ALMOST_ONE = 1 - 1e-8
_MOST_POLICIES = 5000


class ConstrainedSolution(NamedTuple):
    """What `solve_constrained` returns."""

    policy: PerAction
    """Uniform over the legal actions in states that it never visits."""
    expected_return: Scalar
    costs: Float[Array, "C"]
    multipliers: Float[Array, "C"]
    """The return gained for each further unit of a budget, and 0 where it does not bind."""
    occupancy: PerAction
    """Normalised, except at γ = 1, where it is the expected visits."""

    def __repr__(self) -> str:
        return summarize(self)


def solve_constrained(mdp: MDP, gamma: Input, costs: Input, budgets: Input) -> ConstrainedSolution:
    """Maximise the expected return, subject to E Σ_t γ^t costs[c, s_t, a_t] ≤ budgets[c].

    Both are taken from the model's initial distribution. Costs of terminal states and masked
    actions are ignored. This calls SciPy, so it cannot run under `jit`, `vmap` or `grad`.

    >>> import jaxmdp as jm
    >>> best = jm.solve_constrained(jm.MDP([[[1.0]] * 2], [[1, 3]]), 0.5, [[[0, 1]]], [0.5])
    >>> best.policy.tolist(), float(best.expected_return), best.multipliers.tolist()
    ([[0.75, 0.25]], 3.0, [2.0])
    """
    check_model(mdp, needs_actions=True)
    if is_traced(mdp, gamma, costs, budgets) or is_staged():
        raise TypeError(
            "solve_constrained calls SciPy, so it cannot run under jit, vmap or grad. Call it in "
            "a Python loop. The derivative of its return in the budgets is its multipliers."
        )
    gamma, rounding = float(read_gamma(gamma).given), float(np.finfo(default_float()).eps)
    costs, budgets = _read_constraints(mdp, costs, budgets)
    if not mdp.is_valid:
        raise numerical_failure(mdp)
    is_limited = budgets < np.inf
    multipliers = np.zeros(len(budgets))
    with jax.enable_x64(), progress_bar("solve_constrained", unit="policy") as bar:
        mdp = in_default_float(mdp)
        tables = np.concatenate([np.asarray(mdp.rewards)[None], costs])
        search = _Search(mdp, gamma, tables[np.append(True, is_limited)], budgets[is_limited], bar)
        search.meet_budgets(4 * rounding, np.flatnonzero(is_limited))
        policy, multipliers[is_limited] = search.maximize()
        visits = _visits(mdp, gamma, policy, tables)
    totals = np.tensordot(tables, visits)
    mass = visits if gamma == 1 else (1 - gamma) * visits
    return ConstrainedSolution(*to_device((policy, totals[0], totals[1:], multipliers, mass)))


def _read_constraints(
    mdp: MDP, costs: Input, budgets: Input
) -> tuple[Float[np.ndarray, "C S A"], PerCost]:
    costs, budgets = as_floats(costs, "costs"), np.atleast_1d(as_floats(budgets, "budgets"))
    check_shape(budgets, "budgets", budgets.shape[:1])
    hint = "That is one (S, A) table for each budget."
    check_shape(costs, "costs", (len(budgets), *mdp.kernel.shape), hint=hint)
    costs = np.where(np.asarray(mdp.action_mask) & ~np.asarray(mdp.terminal)[:, None], costs, 0)
    require(
        np.isfinite(costs),
        lambda c, s, a: (
            f"costs[{c}] is {costs[c, s, a]} for {mdp.labels.action(a)} in {mdp.labels.state(s)}. "
            "It must be finite. To forbid an action, mask it."
        ),
    )
    require(
        budgets > -np.inf,
        lambda c: f"budgets[{c}] is {budgets[c]}. It must be a number, or inf for no limit.",
    )
    return costs, budgets


def _paying(mdp: MDP, rewards: _Table) -> MDP:
    return mdp.of(mdp.parts._replace(rewards=to_device(rewards), payoffs=None), mdp.labels)


def _visits(mdp: MDP, gamma: float, policy: Input, tables: _Tables) -> _Table:
    # At γ = 1, a state where the process rests is an end only if it neither pays nor costs.
    counted = _paying(mdp, np.abs(tables).sum(axis=0))
    return np.asarray(occupancy(counted, gamma, policy, normalize=False))


@dataclass
class _Search:
    """The deterministic policies found so far. In each row of totals the return comes first."""

    mdp: MDP
    gamma: float
    tables: _Tables
    budgets: PerCost
    bar: Any
    policies: list[_Actions] = field(default_factory=list)
    totals: list[Float[np.ndarray, "1+C"]] = field(default_factory=list)
    scales: Float[np.ndarray, "1+C"] = field(init=False)

    def __post_init__(self) -> None:
        # The best policy for each table alone is a good beginning, and shows the scale of each.
        signs = np.append(1, -np.ones(len(self.budgets)))
        scales = np.max([self._add_best(weights) for weights in np.diag(signs)], axis=0)
        fallback = np.abs(self.tables).max(axis=(1, 2))
        self.scales = np.where(scales > 0, scales, np.where(fallback > 0, fallback, 1))

    def meet_budgets(self, rounding: float, positions: Int[np.ndarray, "C"]) -> None:
        """Find a mixture within the budgets, which are stretched if they miss only by rounding."""
        mixture = self._generate(0, lambda: thriftiest(self._excess()))
        spent = mixture.weights @ np.array(self.totals)[:, 1:]
        if (spent - self.budgets > rounding * np.abs(self.budgets) + _GAP * self.scales[1:]).any():
            raise self._infeasible(spent, positions)
        self.budgets = np.maximum(self.budgets, spent)

    def maximize(self) -> tuple[_Table, PerCost]:
        """The optimal policy and the multipliers."""
        mixture = self._generate(1, lambda: richest(self._scaled()[:, 0], self._excess()))
        mixed = sum(
            mixture.weights[i] * self._visits_of(self.policies[i])[0]
            for i in np.flatnonzero(mixture.weights)
        )
        policy = np.asarray(policy_from_occupancy(mixed, action_mask=self.mdp.action_mask))
        achieved = np.tensordot(self.tables, _visits(self.mdp, self.gamma, policy, self.tables))
        planned = mixture.weights @ self._scaled()
        if not np.allclose(achieved / self.scales, planned, _AGREEMENT, _AGREEMENT):
            raise ConvergenceError(
                "No stationary policy attains the optimum. At gamma = 1 that happens when the best "
                "plan is to stay in a state for ever only some of the time. Use gamma < 1."
            )
        return policy, mixture.prices * self.scales[0] / self.scales[1:]

    def _generate(self, return_weight: float, mix: Callable[[], Mixture]) -> Mixture:
        """Add policies until none improves on `mix()` at its own prices."""
        while len(self.policies) < _MOST_POLICIES:
            mixture = mix()
            weights = np.append(return_weight, -mixture.prices)
            if not weights.any():
                return mixture
            self._add_best(weights / self.scales)
            worth = self._scaled() @ weights
            if worth[-1] <= worth[:-1].max() + _GAP:
                return mixture._replace(weights=np.append(mixture.weights, 0))
        raise ConvergenceError(
            f"The optimum was not found among {_MOST_POLICIES:,} policies. Use fewer constraints."
        )

    def _add_best(self, weights: Float[np.ndarray, "1+C"]) -> Float[np.ndarray, "1+C"]:
        """Add the best policy for the tables so weighted. Give its totals' sizes, 0 if endless."""
        priced = _paying(self.mdp, np.tensordot(weights, self.tables, 1))
        actions, _ = self._at_gamma(lambda gamma: np.asarray(solve(priced, gamma).actions))
        visits, ends = self._visits_of(actions)
        self.policies.append(actions)
        self.totals.append(np.tensordot(self.tables, visits))
        self.bar.update()
        return np.tensordot(np.abs(self.tables), visits) * ends

    def _visits_of(self, actions: _Actions) -> tuple[_Table, bool]:
        return self._at_gamma(lambda gamma: _visits(self.mdp, gamma, actions, self.tables))

    def _at_gamma(self, function: Callable[[float], np.ndarray]) -> tuple[np.ndarray, bool]:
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

    def _scaled(self) -> Float[np.ndarray, "N 1+C"]:
        return np.array(self.totals) / self.scales

    def _excess(self) -> Float[np.ndarray, "N C"]:
        return self._scaled()[:, 1:] - self.budgets / self.scales[1:]

    def _infeasible(self, nearest: PerCost, positions: Int[np.ndarray, "C"]) -> ValueError:
        least = np.min(self.totals, axis=0)[1:]
        if (least > self.budgets).any():
            c = ((least - self.budgets) / self.scales[1:]).argmax()
            return ValueError(
                f"The budgets cannot be met: budgets[{positions[c]}] is {self.budgets[c]:.8g}, "
                f"but the least that any policy spends of costs[{positions[c]}] is {least[c]:.8g}."
            )
        reached = ", ".join(f"{cost:.8g}" for cost in nearest)
        return ValueError(
            f"The budgets cannot be met together, though each can alone. For costs "
            f"{positions.tolist()}, the nearest totals that a policy reaches are [{reached}]."
        )
