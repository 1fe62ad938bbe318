"""Probabilities that are positive, but too small for float32.

They are held as subnormal numbers. XLA's arithmetic takes those for 0, which is harmless under
discounting, but their bits still show that the transition or action is possible.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_subnormal(x: Any) -> Any:
    """In float64 only the least number counts, which stands for one that float32 lost."""
    if x.dtype == np.float64:
        return _bits(x, np.uint64) == 1
    bits = _bits(x, np.uint32)
    return (bits > 0) & (bits < 2**23)


def is_positive(x: Any) -> Any:
    return (x > 0) | is_subnormal(x)


def at_least_subnormal(x: Any, is_possible: Any) -> Any:
    """`x` with the least positive float where it `is_possible` but has underflowed."""
    limits = np.finfo(x.dtype)
    return jnp.where(is_possible & (x < limits.tiny), limits.smallest_subnormal, x)


def _bits(x: Any, dtype: type) -> Any:
    return (jax.lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x).view(dtype)
