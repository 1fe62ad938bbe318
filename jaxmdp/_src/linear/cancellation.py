"""Refusing a total that is only what rounding left of terms that cancel."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxmdp._src.linear.discount import Discount
from jaxmdp._src.linear.solvers.refinement import FLOOR
from jaxmdp._src.support.batch import any_in_batch

Columns = Float[Array, "S *B"]

_LEAST_SHARE = float(np.finfo(np.float64).eps) / FLOOR


def unless_cancelled(
    solve: Callable[[Columns], Columns], rhs: Columns, solution: Columns, discount: Discount
) -> Columns:
    """A method without subtraction errs by a rounding of its solution for |rhs|."""

    def checked() -> Columns:
        size = jnp.maximum(jnp.abs(solution), jnp.abs(rhs)).max(axis=0, keepdims=True)
        gross = solve(jnp.abs(rhs)).max(axis=0, keepdims=True)
        return jnp.where(size < _LEAST_SHARE * gross, jnp.nan, solution)

    if not discount.near_one:
        return solution
    is_at_risk = any_in_batch((discount.complement < _LEAST_SHARE).any())
    return lax.cond(is_at_risk, checked, lambda: solution)
