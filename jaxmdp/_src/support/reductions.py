"""Reductions that XLA's CPU backend compiles to one kernel.

It writes the operand of an ordinary reduction to memory, and reduces that in two or more further
kernels. A reduction of two operands at once is fused with what computes them, which compiles in a
third of the time, and finds a maximum several times faster. These have no derivatives.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Real

from jaxmdp._src.support.types import Flag, Scalar


@partial(jax.jit, static_argnums=(1, 2, 3), inline=True)
def _reduce(
    array: Array, combine: Callable[[Array, Array], Array], neutral: float, first_axis: int = 0
) -> Array:
    array = lax.stop_gradient(array)
    start = np.array(neutral, array.dtype)
    pair = lax.reduce(
        (array, jnp.full_like(array, start)),
        (start, start),
        lambda a, b: (combine(a[0], b[0]), combine(a[1], b[1])),
        range(first_axis, array.ndim),
    )
    return combine(*pair)


def any_of(mask: Bool[Array, "..."]) -> Flag:
    return _reduce(jnp.asarray(mask, bool), lax.bitwise_or, False)


def all_of(mask: Bool[Array, "..."]) -> Flag:
    return _reduce(jnp.asarray(mask, bool), lax.bitwise_and, True)


def max_of(array: Real[Array, "..."]) -> Scalar:
    return _reduce(array, lax.max, -np.inf)


def min_of(array: Real[Array, "..."]) -> Scalar:
    return _reduce(array, lax.min, np.inf)


def max_and_argmax(table: Float[Array, "S A"]) -> tuple[Float[Array, "S"], Int[Array, "S"]]:
    """Of each float64 row, in one pass. Both ignore as many last bits as an index takes."""
    last = 2 ** (table.shape[1] - 1).bit_length() - 1

    def ordered(bits: Array) -> Array:
        """Integers that sort as the floats do, and back."""
        return bits ^ ((bits >> 63) & (2**63 - 1))

    keys = (ordered(table.view(jnp.int64)) | last) - jnp.arange(table.shape[1])[None]
    best = _reduce(keys, lax.max, -(2**63), 1)
    return (ordered(best) & ~last).view(jnp.float64), (last - (best & last)).astype(jnp.int32)


def sum_of(array: Float[Array, "..."]) -> Scalar:
    """For norms and estimates: a long sum is less accurate than `jnp.sum`'s."""
    return _reduce(array, lax.add, 0)


def max_norm(array: Float[Array, "..."]) -> Scalar:
    return max_of(jnp.abs(array))
