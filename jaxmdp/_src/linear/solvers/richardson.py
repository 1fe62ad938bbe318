"""Backups with the slowest mode removed: the quickest solver for a chain that mixes fast.

This is Richardson's iteration with MacQueen's extrapolation. Each step adds the constant that
cancels the mean residual, so the error falls with the chain's second eigenvalue and not with γ.
The transpose gets that rate by keeping the right total mass.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxmdp._src.linear import tuning
from jaxmdp._src.linear.accuracy import norm_goal, passes_in_entries, passes_in_norm
from jaxmdp._src.linear.group import Attempt, Group
from jaxmdp._src.linear.system import Equation
from jaxmdp._src.support.batch import any_in_batch, when
from jaxmdp._src.support.reductions import min_of, sum_of
from jaxmdp._src.support.staging import LEAST_STEP_WORK
from jaxmdp._src.support.types import Count, Flag, PerState, Scalar

_TYPICAL_REDUCTION = 1e-12
_PATIENCE = 4.0
"""How many times over its pace the residual may be before the iteration gives up."""


def affordable_backups(num_states: int, is_dense: bool, rhs: int = 1) -> int:
    """About how many backups cost as much as the method that would replace them."""
    alone = tuning.DENSE_LU_PRODUCTS * num_states
    alone = alone if is_dense else min(num_states / 3, tuning.SPARSE_BACKUPS)
    return max(1, int(alone / (1 + (rhs - 1) / tuning.SOLVES_PER_PRODUCT)))


def richardson(group: Group, so_far: Attempt) -> Attempt:
    size, kernel = group.num_states, group.kernel
    fits_dense = kernel.is_dense or size <= tuning.DENSE_WORKSPACE_STATES
    if group.count > 1 and group.chain is not None and fits_dense:
        budget = affordable_backups(size, kernel.is_dense, group.count)
        return _in_chunks(group, budget, tuning.WORKSPACE_ENTRIES // size)
    budget = affordable_backups(size, kernel.is_dense)
    if group.count > 1 and not group.on_cpu:
        return _in_chunks(group, budget, group.chunk(kernel.size))
    # The cheaper a product is, the more of them should share one check of the residual.
    stride = 1 if kernel.is_dense else 2 if kernel.width > 5 else 4

    def solve(index: Count) -> Attempt:
        equation = group.equation(index)
        handover = tuning.HANDOVER_WORK // max(equation.chain.kernel.size, LEAST_STEP_WORK)
        return _back_up(equation, budget + handover, stride, group.task(index).guess)

    return group.map(solve, 1)


def shared_richardson(group: Group, so_far: Attempt) -> Attempt:
    """One matrix product with the whole dense kernel steps many policies at once."""
    budget = max(affordable_backups(group.num_states, True), 2 * tuning.FEWEST_BACKUPS)
    chunk = max(group.chunk(group.num_states * group.kernel.shape[1]), tuning.LONG_BATCH)
    return _in_chunks(group, budget, chunk)


def _in_chunks(group: Group, budget: int, chunk: int) -> Attempt:
    stride = 4 if group.num_states <= tuning.ITERATE_FROM or not group.on_cpu else 2
    unmixed = group.kernel.is_dense and not group.tasks.axes_of(group.kernel)
    return group.map(lambda i: _back_up(group.equation(i, unmixed=unmixed), budget, stride), chunk)


class _Iterate(NamedTuple):
    solution: PerState
    change: PerState
    """What one plain backup would add to the solution: its residual."""
    residual: Scalar
    size: Scalar
    is_reached: Flag
    entries_pass: Flag
    envelope: Scalar
    """The largest residual that is still on course."""


def _has_no_zero(state: _Iterate) -> Flag:
    return min_of(jnp.abs(state.solution) + jnp.abs(state.change)) > 0


def _back_up(
    equation: Equation, budget: int, stride: int, guess: PerState | None = None
) -> Attempt:
    """Every `stride` steps, it gives up unless it is on course to end within `budget` of them."""
    discount, chain, rhs = equation.discount, equation.chain, equation.rhs
    lifetime = jnp.where(discount.is_one, 1, 1 / discount.complement)
    pace = _TYPICAL_REDUCTION ** (stride / budget)
    # A state that tends to stay put is a slow mode of its own, which Jacobi's scaling removes.
    staying = chain.kernel.staying()
    stay = 1 if staying is None else 1 / (1 - discount.gamma * chain.average(staying))
    # Without that scaling, one extrapolation in each stride does as well, in fewer passes.
    plain_steps = stride - 1 if staying is None else 0
    is_loose = equation.slack > 0
    # Missing mass goes where the right-hand side is, so that unreachable states stay at 0.
    sources = jnp.nan_to_num(jnp.abs(rhs) / equation.norm(rhs))

    def advance(state: _Iterate) -> _Iterate:
        # A constant is added only once every state has been reached, so that zeros stay exact.
        is_reached = state.is_reached
        if not equation.transpose:
            is_reached |= when(~is_reached, lambda: _has_no_zero(state), is_reached)

        def back_up(_: Count | int, pair: tuple[PerState, PerState]) -> tuple[PerState, PerState]:
            x, change = pair
            if equation.transpose:
                scaled = stay * change
                change = scaled + (lifetime * sum_of(change) - sum_of(scaled)) * sources
            else:
                mean = jnp.where(is_reached, sum_of(change) / len(change), 0)
                change = stay * (change - mean) + lifetime * mean
            x = equation.restrict(x + change)
            for _ in range(plain_steps):
                x = rhs + equation.step(lax.optimization_barrier(x))
            x = lax.optimization_barrier(x) if plain_steps else x
            return x, lax.optimization_barrier(equation.plain_residual(x))

        x, change = lax.fori_loop(0, stride - plain_steps, back_up, (state.solution, state.change))
        residual, size = equation.norm(change), equation.norm(x)
        envelope = jnp.where(jnp.isinf(state.envelope), _PATIENCE * residual, pace * state.envelope)
        is_due = ~is_loose & (residual <= 2 * norm_goal(equation, size))
        entries_pass = when(is_due, lambda: passes_in_entries(equation, change, x, size), is_loose)
        return _Iterate(x, change, residual, size, is_reached, entries_pass, envelope)

    def on_course(state: _Iterate) -> Flag:
        # More steps do no harm to a member that is done, and cost less than holding it still.
        is_far = (state.residual > norm_goal(equation, state.size)) | ~state.entries_pass
        return any_in_batch(is_far & (state.residual <= state.envelope) & (state.residual > 0))

    x = jnp.zeros_like(rhs) if guess is None else guess
    change = rhs if guess is None else equation.plain_residual(guess)
    norm = equation.norm(change)
    start = _Iterate(x, change, norm, 0 * norm, is_loose, (norm == 0) | is_loose, norm + jnp.inf)
    end = lax.while_loop(on_course, advance, start)
    certified = passes_in_norm(equation, end.residual, end.size) & end.entries_pass
    return Attempt(end.solution + end.change, certified)
