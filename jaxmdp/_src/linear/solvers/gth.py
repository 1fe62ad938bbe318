"""Gauss-Jordan elimination without subtraction, for tiny chains.

As in the algorithm of Grassmann, Taksar and Heyman, each pivot is the sum of what leaves a state
and never 1 minus what stays. So every entry keeps its relative accuracy, at any γ up to 1.
"""

import jax.numpy as jnp
from jax import lax
from jax.lax import optimization_barrier
from jaxtyping import Array, Float

from jaxmdp._src.kernels.kernel import SHORT_AXIS, combine

WORTH_UNROLLING = 64
"""A smaller batch is quicker as a loop, which XLA compiles into a single kernel."""


def tableau(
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


def eliminate(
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

    if may_unroll and tableau.shape[-1] >= WORTH_UNROLLING:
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
