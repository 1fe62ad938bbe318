"""The best policy within budgets on its discounted costs."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxmdp._src.bellman.dead_ends import avoiding_dead_ends
from jaxmdp._src.bellman.problem import numerical_failure
from jaxmdp._src.constrained.column_generation import ColumnGeneration, count_visits, with_rewards
from jaxmdp._src.constrained.mixture import PerCost
from jaxmdp._src.model import MDP, read_gamma
from jaxmdp._src.model.alignment import aligned
from jaxmdp._src.model.process import check_model, in_default_float
from jaxmdp._src.support.arrays import as_floats, default_float, is_staged, is_traced, to_device
from jaxmdp._src.support.checks import check_entries, check_shape, require
from jaxmdp._src.support.staging import progress_bar
from jaxmdp._src.support.summary import result
from jaxmdp._src.support.types import Input, PerAction, Scalar


@result(policy="S A", costs=None, multipliers=None, occupancy="S A")
class ConstrainedSolution(NamedTuple):
    """The best policy within budgets on its costs.

    Attributes:
        policy: (S, A) probabilities. If γ < 1, it is uniform in states that it never visits, over
            the legal actions that risk no dead end.
        expected_return: its total reward, from the model's `initial`.
        costs: (C,) its total of each cost.
        multipliers: (C,) the return gained for each further unit of a budget, and 0 where that does
            not bind.
        occupancy: (S, A), normalised, except at γ = 1, where it is the expected visits.

    Example:
        >>> import jaxmdp as jm
        >>> jm.solve_constrained(jm.MDP([[[1.0]] * 2], [[1, 3]]), 0.5, [[[0, 1]]], [0.5]).costs
        Array([0.5], dtype=float32)
    """

    policy: PerAction
    expected_return: Scalar
    costs: Float[Array, "C"]
    multipliers: Float[Array, "C"]
    occupancy: PerAction


def solve_constrained(mdp: MDP, gamma: Input, costs: Input, budgets: Input) -> ConstrainedSolution:
    """Maximise the expected return, subject to E Σ_t γ^t costs[c, s_t, a_t] ≤ budgets[c].

    Both are taken from the model's initial distribution. Costs of terminal states and masked
    actions are ignored. The policy never risks a dead end.

    Args:
        mdp: the model.
        gamma: the discount factor, in [0, 1].
        costs: (C, S, A), a table for each constraint.
        budgets: (C,) limits. One of inf only reports its cost.

    Returns:
        A `ConstrainedSolution`.

    Raises:
        TypeError: under `jit`, `vmap` or `grad`, or if the model has no actions.
        ValueError: if the budgets cannot be met, or a dead end cannot be avoided.
        ConvergenceError: if the optimum cannot be certified, or at γ = 1 is not finite.

    Example:
        >>> import jaxmdp as jm
        >>> best = jm.solve_constrained(jm.MDP([[[1.0]] * 2], [[1, 3]]), 0.5, [[[0, 1]]], [0.5])
        >>> best.policy.tolist(), float(best.expected_return), best.multipliers.tolist()
        ([[0.75, 0.25]], 3.0, [2.0])
    """
    check_model(mdp, needs_actions=True)
    if is_traced(mdp, gamma, costs, budgets) or is_staged():
        raise TypeError(
            "solve_constrained cannot run under jit, vmap or grad, because it mixes a varying "
            "number of policies in exact arithmetic. Call it in a Python loop. The derivative of "
            "its return in the budgets is its multipliers."
        )
    gamma, rounding = float(read_gamma(gamma).given), float(np.finfo(default_float()).eps)
    costs, budgets = _read_constraints(mdp, costs, budgets)
    if not mdp.is_valid:
        raise numerical_failure(mdp)
    if mdp.may_have_dead_ends:
        mdp, safe = _without_dead_ends(mdp)
        costs = costs * safe
    is_limited = budgets < np.inf
    multipliers = np.zeros(len(budgets))
    with jax.enable_x64(), progress_bar("solve_constrained", unit="policy") as bar:
        mdp = in_default_float(mdp)
        tables = np.concatenate([np.asarray(mdp.rewards)[None], costs])
        limited = tables[np.append(True, is_limited)]
        search = ColumnGeneration(mdp, gamma, limited, budgets[is_limited], bar)
        search.meet_budgets(4 * rounding, np.flatnonzero(is_limited))
        policy, multipliers[is_limited] = search.maximize()
        visits = count_visits(mdp, gamma, policy, tables)
    totals = np.tensordot(tables, visits)
    mass = visits if gamma == 1 else (1 - gamma) * visits
    return ConstrainedSolution(*to_device((policy, totals[0], totals[1:], multipliers, mass)))


def _read_constraints(
    mdp: MDP, costs: Input, budgets: Input
) -> tuple[Float[np.ndarray, "C S A"], PerCost]:
    costs = aligned(costs, "costs", mdp.labels, ".SA")
    costs, budgets = as_floats(costs, "costs"), np.atleast_1d(as_floats(budgets, "budgets"))
    check_shape(budgets, "budgets", budgets.shape[:1])
    hint = "That is one (S, A) table for each budget."
    check_shape(costs, "costs", (len(budgets), *mdp.kernel.shape), hint=hint)
    costs = np.where(mdp.parts.playable(), costs, 0)
    require(
        np.isfinite(costs),
        lambda c, s, a: (
            f"costs[{c}] is {costs[c, s, a]} for {mdp.labels.action(a)} in {mdp.labels.state(s)}. "
            "It must be finite. To forbid an action, mask it."
        ),
    )
    check_entries(budgets, "budgets", budgets > -np.inf, "a number, or inf for no limit")
    return costs, budgets


def _without_dead_ends(mdp: MDP) -> tuple[MDP, Bool[np.ndarray, "S A"]]:
    """The model with its risky actions masked, and the safe ones. Doomed states then pay 0."""
    doomed, safe = map(np.asarray, avoiding_dead_ends(mdp.kernel, mdp.action_mask, mdp.dead_ends))
    require(
        ~doomed | (np.asarray(mdp.initial) == 0),
        lambda s: (
            f"Every policy returns -inf: it may start in {mdp.labels.state(s)}, from which a dead "
            "end cannot be avoided. Give the model an initial that leaves such states out."
        ),
    )
    legal, parts = np.where(doomed[:, None], mdp.parts.legal, safe), mdp.parts
    parts = parts._replace(legal=to_device(legal), dead_ends=0 * parts.dead_ends)
    return with_rewards(mdp.of(parts, mdp.labels), np.asarray(parts.rewards) * safe), safe
