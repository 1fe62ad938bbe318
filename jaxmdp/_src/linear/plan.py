"""Which solver a batch of systems gets.

A quick method tries the whole batch, sharing what its members share. Each member that it cannot
certify then goes alone to a method that always works, so one hard member slows no other.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.lax import optimization_barrier
from jaxtyping import Array, Float

from jaxmdp._src.kernels.kernel import SHORT_AXIS, combine
from jaxmdp._src.linear.cancellation import unless_cancelled
from jaxmdp._src.linear.factors import Factors
from jaxmdp._src.linear.group import (
    CACHE_ENTRIES,
    WORKSPACE_ENTRIES,
    WORTH_ITERATING,
    Attempt,
    Group,
    Options,
    Solutions,
    Solved,
    as_weights,
)
from jaxmdp._src.linear.solvers.doubling import solve_by_doubling
from jaxmdp._src.linear.solvers.gth import WORTH_UNROLLING, eliminate, tableau
from jaxmdp._src.linear.solvers.richardson import accelerated_backups
from jaxmdp._src.linear.solvers.sweeping import shortest_sweep, sweep
from jaxmdp._src.linear.system import Equation, moves_and_leaks
from jaxmdp._src.support.arrays import is_integer, matmul
from jaxmdp._src.support.batch import Batch, map_chunks, map_range
from jaxmdp._src.support.float64 import KeepDtype
from jaxmdp._src.support.types import Count, Flag, PerState

TINY = 16
"""Up to this many states elimination beats all else, and in a large batch up to twice as many."""

_FEWEST_BACKUPS = 25
_SPARSE_BUDGET = 150


def solve_batch(batch: Batch, options: Options, on_cpu: bool) -> Solved:
    """Solve a batch of `Task`s, in groups that share a chain if there are any."""
    method, axes = _choose(batch, options)

    def solve_group(tasks: Batch) -> Solved:
        solutions, factors = method(Group(tasks, options, on_cpu))
        if options.keeps_factors:
            factors = factors or Factors.blank(solutions.shape[1], len(tasks))
        return Solved(solutions, factors)

    return batch.map_groups(solve_group, axes)


def _choose(batch: Batch, options: Options) -> tuple[Callable[[Group], Solved], set[int]]:
    """The method, and the batch axes along which it takes its groups."""
    system, factors = batch.tree.system, batch.tree.factors.arrays
    every_axis = set(range(len(batch.sizes)))
    chain_axes = batch.axes_of((system.kernel, system.policy, system.recurrent))
    gamma_axes = batch.axes_of(system.discount) - chain_axes
    rhs_axes = every_axis - chain_axes - gamma_axes
    num_states = batch.tree.rhs.shape[-1]

    if num_states <= TINY:
        return _eliminate, every_axis
    if is_integer(system.policy) and system.kernel.sole_successors() is not None:
        return _follow_paths, every_axis
    if batch.count(rhs_axes) > max(1, min(batch.count(gamma_axes), 8)):
        return _solve_many_rhs, rhs_axes
    if factors is not None and factors.is_exact:
        return _factor_each, every_axis
    # What a caller solves loosely is a residual, and those of several gammas share no Krylov space.
    is_unrelated = options.is_partial and bool(batch.axes_of(batch.tree.rhs) & gamma_axes)
    if batch.count(gamma_axes) >= shortest_sweep(num_states, is_unrelated):
        return sweep, gamma_axes
    if num_states <= 2 * TINY and len(batch) >= WORTH_UNROLLING:
        return _eliminate, every_axis
    return _solve_separately, every_axis


def _eliminate(group: Group) -> Solved:
    transpose = group.options.transpose

    def solve_chunk(members: Array) -> Solutions:
        def columns(function: Callable[[Equation], Any]) -> Any:
            return jax.vmap(lambda index: function(group.member(index)), out_axes=-1)(members)

        discounts, excluded, rhs = columns(lambda e: (e.discount, e.excluded, e.rhs))
        matrices = _matrices(group.tasks, members)

        def build(excluded: Array | None, rhs: Array = rhs) -> Array:
            return tableau(*moves_and_leaks(matrices, discounts, excluded), rhs, transpose)

        def solve_again(rhs: Array) -> Array:
            return eliminate(build(excluded, rhs), transpose, may_unroll=False)

        if excluded is None or len(members) == 1:
            tableaux = build(excluded)
        else:
            tableaux = lax.cond(excluded.any(), lambda: build(excluded), lambda: build(None))
        solutions = eliminate(tableaux, transpose)
        if group.options.may_cancel:
            return solutions.T
        return unless_cancelled(solve_again, rhs, solutions, discounts).T

    chunk = max(128, group.chunk(group.num_states**2, CACHE_ENTRIES // 32))
    return Solved(map_chunks(solve_chunk, group.count, chunk))


def _matrices(tasks: Batch, members: Array) -> Float[Array, "S S B"]:
    kernel = tasks[0].system.kernel
    if tasks.axes_of(tasks.tree.system.kernel) or len(members) == 1:
        systems = jax.vmap(lambda index: tasks[index].system)(members)
        return jax.vmap(lambda s: s.kernel.under(s.policy).matrix(), out_axes=-1)(systems)
    num_actions = kernel.shape[1]
    each_action = jnp.broadcast_to(jnp.eye(num_actions)[:, None], (num_actions, *kernel.shape))
    matrices = jax.vmap(kernel.mix)(each_action / kernel.row_sums())
    weights = jax.vmap(lambda index: as_weights(tasks[index].system), out_axes=-1)(members)
    if num_actions > SHORT_AXIS:
        return matmul(jnp.moveaxis(matrices, 0, -1), weights)
    weights = optimization_barrier(weights)
    return combine(
        [matrices[a, ..., None] * weights[:, None, a] for a in range(num_actions)], "sum"
    )


def _follow_paths(group: Group) -> Solved:
    def solve_one(index: Count) -> PerState:
        equation = group.member(index)
        successors = equation.chain.kernel.sole_successors()
        assert successors is not None

        def solve(rhs: PerState) -> PerState:
            return solve_by_doubling(replace(equation, rhs=rhs), successors[:, 0])

        solution = solve(equation.rhs)
        if group.options.may_cancel:
            return solution
        return unless_cancelled(solve, equation.rhs, solution, equation.discount)

    chunk = group.chunk(group.num_states, CACHE_ENTRIES // 8)
    return Solved(map_range(solve_one, group.count, chunk))


def _factor_each(group: Group, chunk: int | None = None) -> Solved:
    return group.solve_each(group.solve_by_lu, group.count, chunk or group.direct_chunk)


def _solve_separately(group: Group) -> Solved:
    """Members whose chains differ, or that are too few to share anything."""
    kernel, budget = group.kernel, _budget(group)
    if _shares_products(group):
        chunk = group.chunk(group.num_states * kernel.shape[1], CACHE_ENTRIES)
        return group.finish(lambda: _back_up(group, max(budget, 50), max(chunk, 64)))
    if group.num_states < WORTH_ITERATING // (2 if group.options.is_partial else 1):
        return _factor_each(group)
    if not group.on_cpu and group.count > 1:
        return group.finish(lambda: _back_up(group, budget, group.direct_chunk))

    group = group.sharing_chain() if group.count == 1 else group
    # The cheaper a product is, the more of them should share one check of the residual.
    stride = 1 if kernel.is_dense else 2 if kernel.width > 5 else 4

    def back_up_one(index: Count) -> tuple[PerState, Flag]:
        return accelerated_backups(group.member(index), budget, stride, group.tasks[index].guess)

    return group.finish(lambda: map_range(back_up_one, group.count, 1))


def _solve_many_rhs(group: Group) -> Solved:
    """Members that share their matrix, as the columns of a Jacobian do."""
    tasks = group.tasks
    if tasks.axes_of(tasks.tree.factors):
        tasks = replace(tasks, tree=tasks.tree._replace(factors=KeepDtype(None)))
    options = replace(group.options, keeps_factors=False)
    group = replace(group, tasks=tasks, options=options).sharing_chain()
    if not group.is_factorable:
        return _solve_separately(group)
    chunk = max(1, WORKSPACE_ENTRIES // group.num_states)
    budget = _budget(group) * 8 // (8 + group.count)
    if budget < _FEWEST_BACKUPS:
        return _factor_each(group, chunk)
    solutions, certified = _back_up(group, budget, chunk)
    return lax.cond(certified.all(), lambda: Solved(solutions), lambda: _factor_each(group, chunk))


def _shares_products(group: Group) -> bool:
    """Whether one matrix product with the whole kernel should step many policies at once."""
    is_shared = group.kernel.is_dense and not group.tasks.axes_of(group.kernel)
    return (
        is_shared
        and group.count >= max(16, 4096 // group.num_states)
        and group.kernel.shape[1] <= (6 if group.num_states > 256 else 16)
    )


def _back_up(group: Group, budget: int, chunk: int) -> Attempt:
    lazy = _shares_products(group)
    stride = 4 if group.num_states <= 256 or not group.on_cpu else 2
    return map_range(
        lambda index: accelerated_backups(group.member(index, lazy=lazy), budget, stride),
        group.count,
        chunk,
    )


def _budget(group: Group) -> int:
    """About how many backups cost as much as the method that would replace them."""
    if group.kernel.is_dense:
        return max(group.num_states // 5, 1)
    return min(group.num_states // 3, _SPARSE_BUDGET)
