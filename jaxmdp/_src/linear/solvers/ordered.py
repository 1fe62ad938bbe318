"""Solving a sparse chain's strong components in turn, for one that is nearly acyclic."""

from functools import partial

import jax.numpy as jnp
from jax import lax

from jaxmdp._src.kernels.components import Components, Graph
from jaxmdp._src.linear.cancellation import is_lost, may_be_lost
from jaxmdp._src.linear.elimination import Elimination
from jaxmdp._src.linear.group import Attempt, Group
from jaxmdp._src.support.arrays import take
from jaxmdp._src.support.reductions import all_of, any_of
from jaxmdp._src.support.scalar_code import ZERO, Index, Memory
from jaxmdp._src.support.types import Count, Flag, PerState, Scalar

_LEAST_PIVOT = 1e-290
"""A smaller one may have lost its terms to underflow."""


def ordered_gth(group: Group, so_far: Attempt) -> Attempt:
    def solve(index: Count) -> Attempt:
        equation, size = group.equation(index).magnified(), group.num_states
        chain, discount = equation.chain, equation.discount
        inside = equation.restrict(jnp.ones(size))
        graph = Graph.of(chain.kernel, discount.gamma * inside[:, None] * chain.weights)
        order = Components.of(graph, size)
        sweep = partial(_in_order, equation.transpose, graph.in_order(order), order)
        rhs, is_excluded = take(equation.rhs, order.states), take(inside, order.states) == 0

        def solve_for(turn: Count | int, found: tuple) -> tuple:
            sides = jnp.where(turn == 0, rhs, jnp.abs(rhs))
            x, pivots, is_done = sweep(discount.complement, sides)
            is_done &= all_of(is_excluded | (pivots > _LEAST_PIVOT))
            return jnp.where(turn == 0, x, found[0]), jnp.abs(x), is_done

        if group.options.may_cancel or not discount.near_one:
            x, _, certified = solve_for(0, (rhs,))
        else:
            turns = 1 + jnp.int32(may_be_lost(discount) & any_of(rhs > 0) & any_of(rhs < 0))
            x, gross, certified = lax.fori_loop(jnp.int32(0), turns, solve_for, (rhs, rhs, True))
            certified &= ~is_lost(x, rhs, gross)
        x = equation.restrict(take(x, order.places)) / equation.unit
        is_bad = equation.has_bad_input
        return Attempt(jnp.where(is_bad, jnp.nan, jnp.where(certified, x, 0)), certified | is_bad)

    return group.map(solve, 1)


def _in_order(
    transpose: bool, graph: Graph, order: Components, leak: Scalar, rhs: PerState
) -> tuple[PerState, PerState, Flag]:
    """The solution, the pivots, and whether it finished within its budget."""
    memory = Memory()
    size, x = len(rhs), memory.cells(rhs)
    num_actions = len(graph.starts) // size

    def span(place: Index) -> tuple[Index, Index]:
        row = place * num_actions
        return memory.read(graph.starts, row), memory.read(graph.starts, row + num_actions)

    elimination = Elimination(memory, graph, span, leak, size)

    def solve_next(state: tuple[Index, Flag]) -> tuple[Index, Flag]:
        place = size - 1 - state[0] if transpose else state[0]
        first, end = memory.read(order.firsts, place), memory.read(order.ends, place)
        is_done = elimination.factor(first, end)
        stop = jnp.where(is_done, end, first)
        if transpose:
            elimination.substitute_transposed(first, stop, x)
        else:
            elimination.substitute(first, stop, x, x.__getitem__)
        return state[0] + end - first, is_done

    is_done = memory.repeat(lambda s: (s[0] < size) & s[1], solve_next, (ZERO, True))[1]
    return x.array, elimination.pivots.array[:-1], is_done
