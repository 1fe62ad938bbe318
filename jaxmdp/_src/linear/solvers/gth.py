"""Gauss-Jordan elimination without subtraction, for tiny chains.

As in the algorithm of Grassmann, Taksar and Heyman, each pivot is the sum of what leaves a state
and never 1 minus what stays. So every entry keeps its relative accuracy, at any γ up to 1.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.lax import optimization_barrier
from jaxtyping import Array, Float, Int

from jaxmdp._src.kernels.kernel import SHORT_AXIS, combine
from jaxmdp._src.linear import tuning
from jaxmdp._src.linear.cancellation import survives_cancelling
from jaxmdp._src.linear.group import Attempt, Group, action_weights
from jaxmdp._src.linear.system import moves_and_leaks
from jaxmdp._src.support.batch import map_chunks
from jaxmdp._src.support.reductions import any_of
from jaxmdp._src.support.types import Count


def gth(group: Group, so_far: Attempt) -> Attempt:
    transpose = group.options.transpose

    def parts(index: Count) -> tuple:
        equation = group.equation(index)
        return equation.discount, equation.excluded, equation.rhs

    def solve_chunk(members: Int[Array, "B"]) -> Attempt:
        discounts, excluded, rhs = jax.vmap(parts, out_axes=-1)(members)
        matrices = _matrices(group, members)

        def build(excluded: Array | None, rhs: Array = rhs) -> Array:
            return _tableau(*moves_and_leaks(matrices, discounts, excluded), rhs, transpose)

        def solve_again(rhs: Array) -> Array:
            return _eliminate(build(excluded, rhs), transpose, may_unroll=False)

        if excluded is None or len(members) == 1:
            tableaux = build(excluded)
        else:
            tableaux = lax.cond(any_of(excluded), lambda: build(excluded), lambda: build(None))
        solutions, certified = _eliminate(tableaux, transpose), jnp.ones(len(members), bool)
        if not group.options.may_cancel:
            certified = survives_cancelling(solve_again, rhs, solutions, discounts)
        return Attempt(solutions.T, certified)

    chunk = max(2 * tuning.LONG_BATCH, group.chunk(group.num_states**2, tuning.CACHE_ENTRIES // 32))
    return map_chunks(solve_chunk, group.count, chunk)


def _matrices(group: Group, members: Int[Array, "B"]) -> Float[Array, "S S B"]:
    kernel, num_actions = group.task(0).system.kernel, group.kernel.shape[1]
    if group.tasks.axes_of(group.kernel) or len(members) == 1 or num_actions > SHORT_AXIS:
        return jax.vmap(lambda index: group.equation(index).chain.matrix(), out_axes=-1)(members)
    each_action = jnp.broadcast_to(jnp.eye(num_actions)[:, None], (num_actions, *kernel.shape))
    matrices = jax.vmap(kernel.mix)(each_action / kernel.row_sums())
    weights = jax.vmap(lambda index: action_weights(group.task(index).system), out_axes=-1)(members)
    if group.options.dtype == jnp.float32:
        weights /= combine([weights[:, None, a] for a in range(num_actions)], "sum")
    weights = optimization_barrier(weights)
    terms = [matrices[a, ..., None] * weights[:, None, a] for a in range(num_actions)]
    return combine(terms, "sum")


def _tableau(
    moves: Float[Array, "S S B"],
    leaks: Float[Array, "S B"],
    rhs: Float[Array, "S B"],
    transpose: bool,
) -> Float[Array, "rows columns B"]:
    """[γP, leaks, b] for values. The transpose has [γPᵀ, b] above a row of the leaks."""
    if not transpose:
        return jnp.concatenate([moves, leaks[:, None], rhs[:, None]], axis=1)
    with_leaks = jnp.concatenate([moves.swapaxes(0, 1), leaks[None]])
    return jnp.concatenate([with_leaks, jnp.pad(rhs, ((0, 1), (0, 0)))[:, None]], axis=1)


def _eliminate(
    tableau: Float[Array, "rows columns B"], transpose: bool, *, may_unroll: bool = True
) -> Float[Array, "S B"]:
    """Solve a batch of systems. With the batch last, each step is a few long vector operations."""
    num_states = len(tableau) - transpose
    rows = jnp.arange(len(tableau))[:, None, None]

    def clear_first_column(k: Array | int, tableau: Array) -> Array:
        """The first column belongs to state k. It is cleared and dropped."""
        row, column = tableau[k, 1:], tableau[:, 0]
        exits = jnp.where(rows[1:, 0] > k, column[1:], 0) if transpose else row[:-1]
        pivot = combine(list(exits), "sum") if num_states <= 2 * SHORT_AXIS else exits.sum(axis=0)
        row = (row / pivot[None])[None]
        return jnp.where(rows == k, row, tableau[:, 1:] + column[:, None] * row)

    if may_unroll and tableau.shape[-1] >= tuning.LONG_BATCH:
        for k in range(num_states):
            tableau = optimization_barrier(clear_first_column(k, tableau))
    else:
        refill = (0, 0), (0, 1), (0, 0)

        # A loop must keep its shape, so a column of zeros goes in ahead of the right-hand side.
        def step(k: Array, tableau: Array) -> Array:
            cleared = clear_first_column(k, tableau)
            return jnp.concatenate([jnp.pad(cleared[:, :-1], refill), cleared[:, -1:]], axis=1)

        tableau = lax.fori_loop(0, num_states, step, tableau)
    return tableau[:num_states, -1]
