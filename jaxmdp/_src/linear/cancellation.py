"""Refusing a total that is only what rounding left of terms that cancel."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxmdp._src.linear.discount import Discount
from jaxmdp._src.support.batch import when
from jaxmdp._src.support.types import Flag

type Columns = Float[Array, "S *B"]

_LEAST_SHARE = float(np.finfo(np.float64).eps) / 1e-6
"""Below this share of the total of its terms' sizes, a solution has under six digits."""


def is_lost(solution: Columns, rhs: Columns, gross: Columns) -> Bool[Array, "*B"]:
    """Even a method without subtraction errs by a rounding of `gross`, the solution for |rhs|."""
    size = jnp.maximum(jnp.abs(solution), jnp.abs(rhs)).max(axis=0)
    return size < _LEAST_SHARE * gross.max(axis=0)


def may_be_lost(discount: Discount) -> Flag:
    return (discount.complement < _LEAST_SHARE).any()


def survives_cancelling(
    solve: Callable[[Columns], Columns], rhs: Columns, solution: Columns, discount: Discount
) -> Bool[Array, "*B"]:
    """The opposite of `is_lost`, with a second solve only if γ is near enough to 1 to need it."""
    every = jnp.ones(rhs.shape[1:], bool)
    if not discount.near_one:
        return every
    return when(may_be_lost(discount), lambda: ~is_lost(solution, rhs, solve(jnp.abs(rhs))), every)
