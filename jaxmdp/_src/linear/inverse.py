"""The whole of (I − γP)⁻¹, with each entry accurate on its own scale."""

import jax
import jax.numpy as jnp

from jaxmdp._src.linear.factors import panels
from jaxmdp._src.linear.gauss_jordan import invert
from jaxmdp._src.linear.primitive import solve
from jaxmdp._src.linear.system import System, moves_and_leaks
from jaxmdp._src.linear.tuning import CACHE_ENTRIES
from jaxmdp._src.support.derivatives import with_derivative
from jaxmdp._src.support.float64 import in_float64
from jaxmdp._src.support.types import Matrix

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
    return jnp.where(excluded[:, None], 0, invert(moves, leaks, panels(len(leaks))[1]))
