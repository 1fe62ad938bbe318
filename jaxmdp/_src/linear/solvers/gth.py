"""Tiny chains, which are inverted without subtraction, many at once."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmdp._src.kernels.kernel import SHORT_AXIS, combine
from jaxmdp._src.linear import tuning
from jaxmdp._src.linear.cancellation import survives_cancelling
from jaxmdp._src.linear.factors import Factors
from jaxmdp._src.linear.gauss_jordan import invert_and_solve
from jaxmdp._src.linear.group import Attempt, Group, action_weights
from jaxmdp._src.linear.system import moves_and_leaks
from jaxmdp._src.support.batch import map_chunks
from jaxmdp._src.support.types import Count, Matrix


def gth(group: Group, so_far: Attempt) -> Attempt:
    size, options = group.num_states, group.options

    def parts(index: Count) -> tuple:
        equation = group.equation(index)
        return equation.discount, equation.excluded, equation.rhs

    def solve_chunk(members: Int[Array, "B"]) -> Attempt:
        discounts, excluded, rhs = jax.vmap(parts, out_axes=-1)(members)
        system = moves_and_leaks(_matrices(group, members), discounts, excluded)
        width = 1 if discounts.near_one else _width(size, len(members))
        inverses, solutions = invert_and_solve(*system, rhs, width, options.transpose)

        def solve(rhs: Float[Array, "S B"]) -> Float[Array, "S B"]:
            return (inverses.swapaxes(0, int(not options.transpose)) * rhs[:, None]).sum(axis=0)

        certified = jnp.ones(len(members), bool)
        if not options.may_cancel:
            certified = survives_cancelling(solve, rhs, solutions, discounts)
        factors = options.keeps and Factors.of_inverses(inverses.reshape(-1, len(members)).T)
        return Attempt(solutions.T, certified, factors)

    chunk = max(8 * tuning.LONG_BATCH, group.chunk(size**2, tuning.CACHE_ENTRIES // 32))
    return map_chunks(solve_chunk, group.count, chunk)


def _width(size: int, count: int) -> int:
    """Wider panels take fewer passes over a batch. A few narrow ones compile into one kernel."""
    if count < tuning.LONG_BATCH or size <= tuning.TINY // 2:
        return 1
    return min((4, 5, 3) if size > tuning.TINY else (2, 3), key=lambda width: -size % width)


def _matrices(group: Group, members: Int[Array, "B"]) -> Float[Array, "S S B"]:
    kernel, num_actions = group.task(0).system.kernel, group.kernel.shape[1]

    def matrix(index: Count) -> Matrix:
        if group.options.dtype == jnp.float32:
            return group.equation(index).chain.matrix()
        system = group.task(index).system
        return system.kernel.weighted(system.policy).matrix()

    if group.tasks.axes_of(group.kernel) or len(members) == 1 or num_actions > SHORT_AXIS:
        return jax.vmap(matrix, out_axes=-1)(members)
    each_action = jnp.broadcast_to(jnp.eye(num_actions)[:, None], (num_actions, *kernel.shape))
    matrices = jax.vmap(kernel.mix)(each_action / kernel.row_sums())
    weights = jax.vmap(lambda index: action_weights(group.task(index).system), out_axes=-1)(members)
    if group.options.dtype == jnp.float32:
        weights /= combine([weights[:, None, a] for a in range(num_actions)], "sum")
    weights = lax.optimization_barrier(weights)
    terms = [matrices[a, ..., None] * weights[:, None, a] for a in range(num_actions)]
    return combine(terms, "sum")
