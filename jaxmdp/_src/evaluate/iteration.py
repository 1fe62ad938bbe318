"""The steps of `evaluate`, and the bound on their error. They run in float64."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmdp._src.bellman.bounds import error_bound, is_proven, perturbation_bound, totals
from jaxmdp._src.bellman.operator import Bellman, average
from jaxmdp._src.bellman.stopping import MOST_BACKUPS, Stopping
from jaxmdp._src.bellman.undiscounted import only_at_one
from jaxmdp._src.linear import System, solve, solve_and_keep
from jaxmdp._src.linear.accuracy import ROUNDING, TOLERANCE, allowance, negligible
from jaxmdp._src.linear.preconditioner import Preconditioner
from jaxmdp._src.linear.solvers import bicgstab
from jaxmdp._src.linear.system import Equation
from jaxmdp._src.linear.tuning import CACHE_ENTRIES
from jaxmdp._src.support.arrays import is_integer
from jaxmdp._src.support.batch import any_in_batch
from jaxmdp._src.support.float64 import in_float64
from jaxmdp._src.support.reductions import all_of, max_norm, max_of
from jaxmdp._src.support.types import Count, Flag, PerState, Scalar

STEP_LIMITS = {"auto": 3, "direct": 3, "iterative": MOST_BACKUPS, "krylov": 100}
_LONGEST_REFINED = 1e13
"""Correcting the values of a chain that lives longer would only magnify their rounding."""


class _Estimate(NamedTuple):
    values: PerState
    residual: PerState
    """The part of it that the next step is to remove."""
    ceiling: Scalar
    """What the residual would be at most without rounding, which can keep it from falling."""
    settled: Flag
    steps: Count
    history: Float[Array, "history"]


def iterate(
    bellman: Bellman, system: System, has_values: Flag, stopping: Stopping, history: Array
) -> tuple:
    """The fields of an `Evaluation`, and whether it may be returned."""
    method, discount, policy = stopping.method, system.discount, system.policy
    is_solved = method in ("auto", "direct")
    if not is_integer(policy):
        policy /= average(policy, jnp.ones_like(bellman.rewards))[:, None]
    rewards, sizes = average(policy, bellman.rewards), average(policy, jnp.abs(bellman.rewards))
    system = System(*system.kernel.collapsed(policy), discount, system.recurrent)
    equation = Equation.of(system, rewards, stopping.dtype)
    if method == "iterative":
        equation = replace(equation, excluded=None, rhs=rewards)
    ones = jnp.ones_like(rewards)
    lifetime = only_at_one(
        discount, lambda: solve(system, ones).max(initial=1), 1 / discount.complement
    )
    lifetime = jnp.where(has_values, lifetime, jnp.inf)
    limit = stopping.limit(STEP_LIMITS[method])
    # Only backups mean anything for a chain that never ends, and only as many as were asked for.
    may_start = has_values | (method == "iterative" and stopping.max_steps is not None)

    def correction(residual: PerState, steps: Count) -> tuple[PerState, Any]:
        if method == "iterative":
            return residual, None
        if method == "krylov":
            inverse, budget = (
                Preconditioner.of(equation, on_cpu=False),
                64 << jnp.minimum(steps, 16),
            )
            return bicgstab.correct(inverse, residual, 1e-12 * max_norm(residual), budget)[0], None
        if method == "auto" and stopping.may_need_tight_bound(discount):
            return solve_and_keep(system, residual)
        return solve(system, residual, is_direct=method == "direct"), None

    def unproven(values: PerState, residual: PerState) -> PerState:
        """The residuals that are too large beside their own state's terms."""
        scale = jnp.abs(rewards) + equation.step(jnp.abs(values))
        allowed = (allowance(scale, max_norm(values)) + negligible(equation)) / lifetime
        return jnp.where(jnp.abs(residual) > allowed + ROUNDING * scale + 1e-305, residual, 0)

    def advance(state: _Estimate, change: PerState) -> _Estimate:
        values = jnp.where(bellman.terminal, 0, state.values + change)
        residual, size = equation.residual(values), max_norm(values)
        ceiling = max_norm(residual)
        is_close = lifetime * ceiling <= stopping.target(size) / 2
        if method == "iterative":
            ceiling = jnp.minimum(discount.gamma * state.ceiling, ceiling)
        elif method == "krylov":
            # Near γ = 1 a residual at its floor can hide an error, which the next change reveals.
            ceiling = jnp.maximum(ceiling, max_norm(change) * ROUNDING / TOLERANCE[values.dtype])
        else:
            is_close |= (stopping.tol is None) | (state.steps > 0) | (lifetime > _LONGEST_REFINED)
        settled = has_values & (is_close | (ceiling <= ROUNDING * size))
        if stopping.tol is None and not is_solved:
            left = lax.cond(any_in_batch(settled), unproven, lambda _, same: same, values, residual)
            residual = jnp.where(settled & (method == "krylov"), left, residual)
            settled &= all_of(left == 0)
        history = state.history
        history = (
            history.at[state.steps].set(max_norm(change), mode="drop") if len(history) else history
        )
        return _Estimate(values, residual, ceiling, settled, state.steps + 1, history)

    def unfinished(state: _Estimate) -> Flag:
        return may_start & ~state.settled & (state.steps < limit) & jnp.isfinite(state.ceiling)

    def step(carry: tuple[_Estimate, Any]) -> tuple[_Estimate, Any]:
        state = carry[0]
        change, factors = correction(state.residual, state.steps)
        # Left to `vmap`, holding members still would give each a copy of the factors.
        choose = partial(jnp.where, unfinished(state))
        return jax.tree.map(choose, advance(state, change), state), factors

    level = max_norm(equation.rhs)
    start = _Estimate(
        0 * ones, equation.rhs, level, has_values & (level == 0), jnp.int32(0), history
    )
    no_factors = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, (start, None))[1])
    end, factors = lax.while_loop(
        lambda carry: any_in_batch(unfinished(carry[0])), step, (start, no_factors)
    )

    size, chunk = max_norm(end.values), max(1, CACHE_ENTRIES // system.kernel.size)
    residual, noise = in_float64(_residual, equation, sizes, end.values, stopping, chunk=chunk)

    rough = max_of(jnp.abs(residual) + noise) * lifetime
    arguments = system, stopping, (residual, noise, sizes), stopping.epsilon * size, factors
    bound = error_bound(stopping, discount, size, end.settled, rough, _tight_bound, *arguments)
    converged, usable = stopping.verdict(bound, end.settled, end.steps)
    usable &= may_start & (~end.settled | is_proven(bound, discount, end.values, bellman.rewards))
    return end.values, bound, converged, end.steps, end.history, usable


def _tight_bound(
    system: System, stopping: Stopping, amounts: tuple, rounding: Scalar, factors: Any
) -> Scalar:
    """The error is the discounted total of the residual, give or take that of its rounding."""
    (residual, noise, sizes), discount = amounts, system.discount
    needs_gross = stopping.method in ("auto", "direct") and discount.near_one
    amounts = (residual, noise, sizes * discount.is_near_one)[: 2 + needs_gross]
    found, neglected = totals(system, *amounts, rounding=rounding, factors=factors)
    bound = max_of(jnp.abs(found[0]) + found[1]) + 2 * neglected
    if not needs_gross:
        return bound
    stable = jnp.where(discount.is_near_one, perturbation_bound(stopping, found[2]), bound)
    return jnp.fmin(bound, stable)


def _residual(
    equation: Equation, reward_sizes: PerState, values: PerState, stopping: Stopping
) -> tuple[PerState, PerState]:
    """The residual of `values`, and how far rounding can move it."""
    chain, anywhere = equation.chain, jnp.ones(len(values), bool)
    bellman = Bellman(chain.kernel, reward_sizes[:, None], equation.discount, anywhere, ~anywhere)
    return equation.regrouped_residual(values), chain.average(
        bellman.rounding(values, stopping.epsilon)
    )
