"""One power series for a whole sweep of γ on a large sparse chain.

With u_k = P^k b, the solution is (u_0 + Σ_k γ^k (u_k − u_(k−1))) / (1 − γ). The differences die
out as the chain mixes and do not depend on γ, so each γ costs one row of a matrix product.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxmdp.linalg.system import Equation
from jaxmdp.support.arrays import dot, matmul
from jaxmdp.support.types import Count, PerState

_MAX_BLOCK = 64
_BLOCK_BYTES = 2**28
_TERMS_PER_MEMBER = 16
"""Beyond this many terms for each member that is left, separate solves are quicker."""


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

    def add_block(power: PerState, previous: PerState, terms: Count) -> tuple[Array, ...]:
        def next_term(pair: tuple[PerState, PerState], _: None) -> tuple[tuple, PerState]:
            return (shared.move(pair[0]), pair[0]), pair[0] - pair[1]

        (power, previous), differences = lax.scan(next_term, (power, previous), length=block)
        exponents = (terms + jnp.arange(block + 1, dtype=jnp.int32)).astype(float)
        weights = factors[:, None] * gammas[:, None] ** exponents[None]
        residuals = jnp.abs(weights[:, -1]) * shared.norm(power - previous)
        return matmul(weights[:, :-1], differences), residuals, power, previous, terms + block

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        gained, *rest = add_block(*state[2:])
        return state[0] + gained, *rest

    def unfinished(state: tuple[Array, ...]) -> Array:
        sizes = jax.vmap(shared.norm)(state[0])
        goals = jax.vmap(lambda index, size: member(index).goal(size))(members, sizes)
        left = (state[1] > goals) & (mismatches <= goals) & (complements > 0)
        return state[-1] < (_TERMS_PER_MEMBER * left.sum() + 4 * block) * left.any().astype(int)

    first = add_block(seed, jnp.zeros_like(seed), jnp.int32(0))
    solutions, residuals, *_ = lax.while_loop(unfinished, advance, first)
    certified = jax.vmap(lambda index, x, left: member(index).certifies(left, shared.norm(x)))
    return solutions, certified(members, solutions, residuals + mismatches) & (complements > 0)
