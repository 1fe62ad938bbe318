"""Bounds on the true error of a value function. All of this runs in float64."""

import math
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxmdp._src.kernels import Kernel
from jaxmdp._src.linear.discount import Discount
from jaxmdp._src.linear.factors import Factors
from jaxmdp._src.linear.primitive import solve
from jaxmdp._src.linear.system import System
from jaxmdp._src.support.types import PerAction, PerState, Scalar

SAFETY = 1.01
"""Covers the rounding of a bound's own arithmetic, and the error of the solves that it uses."""
_NEGLIGIBLE = 0.03


def advantages_of(
    kernel: Kernel, rewards: PerAction, discount: Discount, values: PerState
) -> PerAction:
    """r + γPV − V, in a form in which the size of V does not cancel."""
    return rewards + discount.gamma * kernel.drift(values) - discount.complement * values[:, None]


def advantage_noise(
    kernel: Kernel,
    rewards: PerAction,
    discount: Discount,
    values: PerState,
    epsilon: Scalar,
    *,
    crude: bool = False,
) -> PerAction:
    """How far rounding can move each of `advantages_of`, with inputs held to within `epsilon`.

    A `crude` figure saves a pass over the kernel.
    """
    terms = jnp.abs(rewards) + discount.gamma * (
        jnp.ptp(values) if crude else kernel.variation(values)
    )
    terms += discount.complement * jnp.abs(values)[:, None]
    arithmetic = (2 + math.log2(kernel.width) / 2) * float(np.finfo(np.float64).eps)
    return (2 * epsilon + arithmetic) * terms


def accumulate(
    system: System, *amounts: PerState, rounding: Scalar, factors: Factors | None = None
) -> tuple[Float[Array, "N S"], Scalar]:
    """The discounted total of each of `amounts`, paid at every step, and how far each may be off.

    That is a small share of the values' `rounding`, so a total often needs only a few digits.
    """
    neglected = jnp.where(system.discount.is_near_one, 0, _NEGLIGIBLE * rounding)
    total = partial(solve, system, slack=neglected * system.discount.complement, factors=factors)
    return lax.map(total, jnp.stack(amounts)), neglected
