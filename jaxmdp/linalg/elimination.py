"""Gauss-Jordan elimination without subtraction, for tiny chains.

As in the algorithm of Grassmann, Taksar and Heyman, each pivot is the sum of what leaves a state
and never 1 minus what stays. So every entry keeps its relative accuracy, at any γ up to 1.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmdp.linalg.system import Equation
from jaxmdp.transitions.kernel import combine


def tableau(equation: Equation) -> Float[Array, "rows columns"]:
    """[γP, leaks, b] for values. The transpose has [γPᵀ, b] above a row of the leaks."""
    moves, leaks = equation.moves_and_leaks()
    if not equation.transpose:
        return jnp.concatenate([moves, leaks[:, None], equation.rhs[:, None]], axis=1)
    with_leaks = jnp.concatenate([moves.T, leaks[None]])
    return jnp.concatenate([with_leaks, jnp.pad(equation.rhs, (0, 1))[:, None]], axis=1)


def eliminate(tableaux: Float[Array, "rows columns B"], transpose: bool) -> Float[Array, "B S"]:
    """Solve a batch of tableaux. With the batch last, each step is a few long vector operations."""
    num_states = tableaux.shape[0] - transpose
    is_row = jnp.arange(tableaux.shape[0])[:, None, None]

    def clear_column(k: Array, table: Array) -> Array:
        row, column = table[k], table[:, k]
        exits = column if transpose else row
        pivot = combine([jnp.where(j > k, exits[j], 0) for j in range(1, num_states + 1)], "sum")
        row = (row / pivot)[None]
        return jnp.where(is_row == k, row, table + column[:, None] * row)

    return lax.fori_loop(0, num_states, clear_column, tableaux)[:num_states, -1].T
