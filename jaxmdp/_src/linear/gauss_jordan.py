"""The whole of (I − γP)⁻¹, by Gauss-Jordan elimination without subtraction.

As in the algorithm of Grassmann, Taksar and Heyman, each pivot is the sum of what leaves a state
and never 1 minus what stays. So every entry keeps its relative accuracy, at any γ up to 1.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxmdp._src.kernels.kernel import combine
from jaxmdp._src.support.arrays import items, matmul
from jaxmdp._src.support.types import Count

type Matrices = Float[Array, "rows columns *B"]
"""With the batch last, each step is a few long vector operations."""
type Vectors = Float[Array, "S *B"]


def with_leaks(
    moves: Matrices, leaks: Vectors, size: int, rows: int = 0, columns: int = 0
) -> Matrices:
    """[γP, leaks], padded to `size` with states that end at once, and then with zeros."""
    extra, batch = size - len(leaks), [(0, 0)] * (leaks.ndim - 1)
    leaks = jnp.pad(leaks, [(0, extra), *batch], constant_values=1)
    # XLA joins arrays one number at a time, but pads and updates them in vectors.
    table = jnp.pad(
        lax.optimization_barrier(moves), [(0, extra + rows), (0, extra + 1 + columns), *batch]
    )
    return table.at[:size, size].set(leaks)


def invert(moves: Matrices, leaks: Vectors, width: int) -> Matrices:
    """The inverse of I − `moves`, whose rows lack `leaks` of 1, taking `width` states at a time."""
    size = len(leaks)
    if size == 1:
        return 1 / leaks[None]
    width = 1 if width >= size else width
    padded = size + -size % width
    return _eliminate(with_leaks(moves, leaks, padded), padded, width)[:size, :size]


def invert_and_solve(
    moves: Matrices, leaks: Vectors, rhs: Vectors, width: int, transpose: bool
) -> tuple[Matrices, Vectors]:
    """`invert`, and a solution. Unlike a product with the inverse, it keeps close values apart."""
    size = len(leaks)
    padded = size + -size % width
    place = np.s_[-1, :size] if transpose else np.s_[:size, -1]
    table = with_leaks(moves, leaks, padded, int(transpose), int(not transpose))
    table = _eliminate(table.at[place].set(rhs), padded, width)
    return table[:size, :size], table[place]


def _eliminate(table: Matrices, size: int, width: int) -> Matrices:
    """Of [γP, leaks], which may have a further row or column."""

    def numbered(count: int, axis: int) -> Array:
        return jnp.expand_dims(jnp.arange(count), [i for i in range(table.ndim) if i != axis])

    def clear(panel: Count, table: Matrices) -> Matrices:
        first = panel * width
        down, across = (numbered(table.shape[axis], axis) - first for axis in (0, 1))
        in_rows, in_columns = ((place >= 0) & (place < width) for place in (down, across))
        rows, columns = items(table, first, width), items(table, first, width, axis=1)
        exits = _sum_rows(jnp.where(across >= width, rows, 0)[:, : size + 1])
        corner = invert(items(rows, first, width, axis=1), exits, 1)
        # With an identity in each, one product also fills the panel's own rows and columns.
        rows = jnp.where(in_columns, across == numbered(width, 0), rows)
        rows = rows / exits[None] if width == 1 else _times(corner, rows)
        columns = jnp.where(in_rows, down == numbered(width, 1), columns)
        return jnp.where(in_rows | in_columns, 0, table) + _times(columns, rows)

    return lax.fori_loop(0, size // width, clear, table)


def _sum_rows(table: Matrices) -> Float[Array, "rows *B"]:
    return table.sum(axis=1) if table.ndim == 2 else combine(list(table.swapaxes(0, 1)), "sum")


def _times(left: Matrices, right: Matrices) -> Matrices:
    if left.ndim == 2 and len(right) > 1:
        return matmul(left, right)
    # Or XLA would compute an entry of each again for every use.
    left, right = lax.optimization_barrier((left, right))
    return combine([left[:, k, None] * right[None, k] for k in range(len(right))], "sum")
