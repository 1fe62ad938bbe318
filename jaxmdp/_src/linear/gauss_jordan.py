"""The whole of (I − γP)⁻¹, by Gauss-Jordan elimination without subtraction.

As in the algorithm of Grassmann, Taksar and Heyman, each pivot is the sum of what leaves a state
and never 1 minus what stays. So every entry keeps its relative accuracy, at any γ up to 1.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmdp._src.kernels.kernel import combine
from jaxmdp._src.support.arrays import items, matmul
from jaxmdp._src.support.types import Count

type Matrices = Float[Array, "rows columns *B"]
"""With the batch last, each step is a few long vector operations."""


def with_leaks(moves: Matrices, leaks: Float[Array, "S *B"], size: int) -> Matrices:
    """[γP, leaks], padded to `size` with states that end at once."""
    padding, batch = [(0, size - len(leaks))], [(0, 0)] * (leaks.ndim - 1)
    leaks = jnp.pad(leaks, padding + batch, constant_values=1)
    return jnp.concatenate([jnp.pad(moves, 2 * padding + batch), leaks[:, None]], axis=1)


def invert(moves: Matrices, leaks: Float[Array, "S *B"], width: int) -> Matrices:
    """The inverse of I − `moves`, whose rows lack `leaks` of 1, taking `width` states at a time."""
    if len(leaks) == 1:
        return 1 / leaks[None]
    width = 1 if width >= len(leaks) else width
    count, batch = -(-len(leaks) // width), range(2, moves.ndim)

    def clear(panel: Count, table: Matrices) -> Matrices:
        first, inside = panel * width, jnp.expand_dims(jnp.arange(width), (1, *batch))
        across = jnp.expand_dims(jnp.arange(len(table) + 1) - first, (0, *batch))
        down = across[:, :-1].swapaxes(0, 1)
        in_columns, in_rows = ((place >= 0) & (place < width) for place in (across, down))
        rows, columns = items(table, first, width), items(table, first, width, axis=1)
        exits = _sum_rows(jnp.where(across >= width, rows, 0))
        corner = invert(items(rows, first, width, axis=1), exits, 1)
        # With an identity in each, one product also fills the panel's own rows and columns.
        rows = _times(corner, jnp.where(in_columns, across == inside, rows))
        columns = jnp.where(in_rows, down == inside.swapaxes(0, 1), columns)
        return jnp.where(in_rows | in_columns, 0, table) + _times(columns, rows)

    table = lax.fori_loop(0, count, clear, with_leaks(moves, leaks, count * width))
    return table[: len(leaks), : len(leaks)]


def _sum_rows(table: Matrices) -> Float[Array, "rows *B"]:
    return table.sum(axis=1) if table.ndim == 2 else combine(list(table.swapaxes(0, 1)), "sum")


def _times(left: Matrices, right: Matrices) -> Matrices:
    if left.ndim == 2 and len(right) > 1:
        return matmul(left, right)
    # Or XLA would compute an entry of each again for every use.
    left, right = lax.optimization_barrier((left, right))
    return combine([left[:, k, None] * right[None, k] for k in range(len(right))], "sum")
