"""The whole of (I − γP)⁻¹, by Gauss-Jordan elimination in panels.

As in `solvers/gth.py` nothing is subtracted, so every entry keeps its relative accuracy.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxmdp._src.linear.factors import panels, with_leaks
from jaxmdp._src.linear.primitive import solve
from jaxmdp._src.linear.system import System, moves_and_leaks
from jaxmdp._src.linear.tuning import CACHE_ENTRIES
from jaxmdp._src.support.arrays import matmul
from jaxmdp._src.support.derivatives import with_derivative
from jaxmdp._src.support.float64 import in_float64
from jaxmdp._src.support.types import Count, Matrix, PerState

_MOST_SPARSE_STATES = 8192
"""Beyond this, iterating on each column of a sparse chain is the quicker way."""


def inverse(system: System) -> Matrix:
    num_states = system.kernel.shape[0]
    matrix = jax.vmap(lambda column: solve(system, column), out_axes=1)(jnp.eye(num_states))
    if not system.kernel.is_dense and num_states > _MOST_SPARSE_STATES:
        return matrix
    chunk = max(1, CACHE_ENTRIES // num_states**2)
    return with_derivative(in_float64(_inverse, system, chunk=chunk), matrix)


def _inverse(system: System) -> Matrix:
    excluded, matrix = system.excluded, system.kernel.under(system.policy).matrix()
    moves, leaks = moves_and_leaks(matrix, system.discount, excluded)
    return jnp.where(excluded[:, None], 0, _invert(moves, leaks, *panels(len(leaks))))


def _invert(moves: Matrix, leaks: PerState, count: int, width: int) -> Matrix:
    if len(leaks) == 1:
        return 1 / leaks[None]
    if count == 1:
        count, width = width, 1

    def clear(panel: Count, table: Matrix) -> Matrix:
        first, inside = panel * width, jnp.arange(width)
        place = jnp.arange(len(table) + 1) - first
        is_inside = (place >= 0) & (place < width)
        rows = lax.dynamic_slice_in_dim(table, first, width)
        columns = lax.dynamic_slice_in_dim(table, first, width, axis=1)
        exits = jnp.where(place[None] >= width, rows, 0).sum(axis=1)
        corner = _invert(lax.dynamic_slice_in_dim(rows, first, width, axis=1), exits, width, 1)
        # With an identity in each, one product also fills the panel's own rows and columns.
        rows = jnp.where(is_inside[None], place[None] == inside[:, None], rows)
        columns = jnp.where(is_inside[:-1, None], place[:-1, None] == inside[None], columns)
        times = jnp.multiply if width == 1 else matmul
        kept = jnp.where(is_inside[:-1, None] | is_inside[None], 0, table)
        return kept + times(columns, times(corner, rows))

    table = lax.fori_loop(0, count, clear, with_leaks(moves, leaks, count * width))
    return table[: len(leaks), : len(leaks)]
