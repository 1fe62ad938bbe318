"""One power series for a whole sweep of γ on one chain.

With u_k = P^k b, the solution is (u_0 + Σ_k γ^k (u_k − u_(k−1))) / (1 − γ). The differences die
out as the chain mixes and do not depend on γ, so each γ costs one row of a matrix product.
Each entry is a sum of its own terms alone, so that tiny ones are accurate too.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxmdp._src.linear import tuning
from jaxmdp._src.linear.accuracy import (
    norm_goal,
    norm_proves_entries,
    passes_in_entries,
    passes_in_norm,
)
from jaxmdp._src.linear.group import Attempt, Group
from jaxmdp._src.support.arrays import dot, matmul
from jaxmdp._src.support.reductions import all_of, any_of, max_of, min_of
from jaxmdp._src.support.types import Count, Flag, PerState

_MAX_BLOCK = 64
_BLOCK_BYTES = 2**28


class _Sum(NamedTuple):
    solutions: Float[Array, "B S"]
    certified: Bool[Array, "B"]
    is_close: Bool[Array, "B"]
    """Whether more terms could not help."""
    power: PerState
    previous: PerState
    terms: Count


def power_series(group: Group, so_far: Attempt) -> Attempt:
    """Only members whose right-hand sides are multiples of one vector can be certified."""
    shared, seed, members = group.equation(0), common_rhs(group), jnp.arange(group.count)
    block = max(8, min(_MAX_BLOCK, _BLOCK_BYTES // (8 * len(seed))))
    is_dense = group.kernel.is_dense
    terms_each = tuning.DENSE_LU_PRODUCTS * len(seed) if is_dense else tuning.SPARSE_SERIES_TERMS

    def compare(index: Count) -> tuple[Array, ...]:
        rhs, discount = (equation := group.equation(index)).rhs, equation.discount
        multiple = dot(rhs, seed) / dot(seed, seed)
        is_along = all_of(jnp.abs(rhs - multiple * seed) <= 1e-13 * jnp.abs(rhs))
        return discount.gamma, multiple / discount.complement, is_along & ~discount.is_one

    gammas, factors, is_fit = group.map(compare)

    def add_block(state: _Sum) -> _Sum:
        def next_term(pair: tuple[PerState, PerState], _: None) -> tuple[tuple, PerState]:
            return (shared.move(pair[0]), pair[0]), pair[0] - pair[1]

        (power, previous), differences = lax.scan(
            next_term, (state.power, state.previous), length=block
        )
        exponents = (state.terms + jnp.arange(block + 1, dtype=jnp.int32)).astype(float)
        weights = factors[:, None] * gammas[:, None] ** exponents[None]
        solutions = state.solutions + matmul(weights[:, :-1], differences)
        tail = lax.optimization_barrier(power - previous)
        residuals = jnp.abs(weights[:, -1]) * shared.norm(tail)

        def judge(row: tuple[Count, PerState]) -> tuple[Flag, Flag]:
            index, x = row
            equation, size = group.equation(index), shared.norm(x)
            least = min_of(jnp.abs(x))
            entries_pass = lax.cond(
                norm_proves_entries(equation, residuals[index], size, least),
                lambda: True,
                lambda: passes_in_entries(equation, weights[index, -1] * tail, x, size),
            )
            is_close = residuals[index] <= norm_goal(equation, size)
            certified = passes_in_norm(equation, residuals[index], size) & entries_pass
            return certified, certified | (is_close & entries_pass)

        # Row by row, because XLA would write out the absolute values of them all.
        certified, is_close = lax.map(judge, (members, solutions))
        return _Sum(solutions, certified, is_close, power, previous, state.terms + block)

    def unfinished(state: _Sum) -> Flag:
        left = is_fit & ~state.is_close & ~so_far.certified
        return any_of(left) & (state.terms < terms_each * left.sum() + 4 * block)

    unknown = so_far.certified
    empty = _Sum(jnp.zeros(()), unknown, unknown, seed, jnp.zeros_like(seed), jnp.int32(0))
    end = lax.while_loop(unfinished, add_block, add_block(empty))
    return Attempt(end.solutions, end.certified & is_fit)


def common_rhs(group: Group) -> PerState:
    """The usable right-hand side with the least γ, scaled to 1."""
    rhs = group.tasks.tree.rhs
    if group.tasks.axes_of(rhs):

        def rank(index: Count) -> Array:
            equation = group.equation(index)
            is_unusable = equation.has_bad_input | all_of(equation.rhs == 0)
            return jnp.where(is_unusable, 2, equation.discount.gamma)

        rhs = group.task(group.map(rank).argmin().astype(jnp.int32)).rhs
    size = max_of(jnp.abs(rhs))
    return jnp.where(size > 0, rhs / size, 1).ravel()
