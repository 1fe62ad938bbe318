"""One power series for a whole sweep of γ on a large sparse chain.

With u_k = P^k b, the solution is (u_0 + Σ_k γ^k (u_k − u_(k−1))) / (1 − γ). The differences die
out as the chain mixes and do not depend on γ, so each γ costs one row of a matrix product.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxmdp._src.linear.system import Equation
from jaxmdp._src.support.arrays import dot, matmul
from jaxmdp._src.support.types import Count, Flag, PerState

_MAX_BLOCK = 64
_BLOCK_BYTES = 2**28
_TERMS_PER_MEMBER = 16
"""Beyond this many terms for each member that is left, separate solves are quicker."""


class _Sum(NamedTuple):
    solutions: Float[Array, "B S"]
    sizes: Float[Array, "B"]
    residuals: Float[Array, "B"]
    power: PerState
    previous: PerState
    terms: Count


def sum_series(
    member: Callable[[Count], Equation], count: int, seed: PerState
) -> tuple[Float[Array, "B S"], Bool[Array, "B"]]:
    """Solutions, and which are certified. Only right-hand sides along `seed` can be."""
    members, shared = jnp.arange(count, dtype=jnp.int32), member(jnp.int32(0))
    block = max(8, min(_MAX_BLOCK, _BLOCK_BYTES // (8 * len(seed))))

    def compare(index: Count) -> tuple[Array, ...]:
        equation = member(index)
        multiple = dot(equation.rhs, seed) / dot(seed, seed)
        mismatch = equation.norm(equation.rhs - multiple * seed)
        return equation.discount.gamma, equation.discount.complement, multiple, mismatch

    gammas, complements, multiples, mismatches = jax.vmap(compare)(members)
    factors = multiples / complements

    def add_block(state: _Sum) -> _Sum:
        def next_term(pair: tuple[PerState, PerState], _: None) -> tuple[tuple, PerState]:
            return (shared.move(pair[0]), pair[0]), pair[0] - pair[1]

        (power, previous), differences = lax.scan(
            next_term, (state.power, state.previous), length=block
        )
        exponents = (state.terms + jnp.arange(block + 1, dtype=jnp.int32)).astype(float)
        weights = factors[:, None] * gammas[:, None] ** exponents[None]
        residuals = jnp.abs(weights[:, -1]) * shared.norm(power - previous)
        solutions = state.solutions + matmul(weights[:, :-1], differences)
        # Row by row, because XLA would write out the absolute values of them all.
        sizes = lax.map(shared.norm, solutions)
        return _Sum(solutions, sizes, residuals, power, previous, state.terms + block)

    def unfinished(state: _Sum) -> Flag:
        goals = jax.vmap(lambda index, size: member(index).goal(size))(members, state.sizes)
        left = (state.residuals > goals) & (mismatches <= goals) & (complements > 0)
        return state.terms < (_TERMS_PER_MEMBER * left.sum() + 4 * block) * left.any().astype(int)

    unknown = jnp.zeros(count)
    empty = _Sum(jnp.zeros(()), unknown, unknown, seed, jnp.zeros_like(seed), jnp.int32(0))
    end = lax.while_loop(unfinished, add_block, add_block(empty))
    certified = jax.vmap(lambda index, left, size: member(index).certifies(left, size))
    return end.solutions, certified(members, end.residuals + mismatches, end.sizes) & (
        complements > 0
    )
