"""Bounds on the largest true error of a value function. All of this runs in float64."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxmdp._src.bellman.stopping import Stopping
from jaxmdp._src.linear import Discount, System, solve
from jaxmdp._src.linear.accuracy import TOLERANCE
from jaxmdp._src.support.float64 import rarely
from jaxmdp._src.support.reductions import max_of
from jaxmdp._src.support.types import Flag, PerState, Scalar

SAFETY = 1.01
"""Covers the rounding of a bound's own arithmetic, and the error of the solves that it uses."""
_NEGLIGIBLE = 0.03
_LOOSEST_PROOF = 1e-2


def error_bound(
    stopping: Stopping,
    discount: Discount,
    size: Scalar,
    settled: Flag,
    rough: Scalar,
    tight: Callable[..., Scalar],
    *arguments: PyTree,
) -> Scalar:
    """The `rough` bound, or if that misses the target `tight(*arguments)`, which costs solves.

    Both are for the values before they are rounded. `size` is the largest of them.
    """
    bound, rounding = rough, stopping.epsilon * size + 2e-16 * size
    if stopping.may_need_tight_bound(discount):
        is_loose = settled & ~(SAFETY * rough + rounding <= stopping.target(size))
        closer = rarely(is_loose, tight, *arguments, otherwise=rough)
        bound = jnp.where(is_loose, jnp.fmin(rough, closer), rough)
    return SAFETY * bound + rounding


def totals(
    system: System, *amounts: PerState, rounding: Scalar, factors: Any = None
) -> tuple[Float[Array, "N S"], Scalar]:
    """The discounted total of each of `amounts`, paid at every step, and how far each may be off.

    That is a small share of the values' `rounding`, so a total often needs only a few digits.
    """
    neglected = jnp.where(system.discount.is_near_one, 0, _NEGLIGIBLE * rounding)
    slack = jnp.maximum(neglected * system.discount.complement, jnp.finfo(float).tiny)
    total = partial(solve, system, slack=slack, factors=factors)
    return lax.map(total, jnp.stack(amounts)), neglected


def perturbation_bound(stopping: Stopping, gross: PerState) -> Scalar:
    """A bound for a certified solve, however long the chain lives. `gross` is the value of |r|.

    By the Markov chain tree theorem, each value is a ratio of sums of products of S probabilities.
    So relative errors of ε in those move it by at most 2Sε of its gross.
    """
    share = TOLERANCE[np.dtype(np.float64)] / 2 + 4 * len(gross) * stopping.epsilon
    return share * max_of(gross)


def is_proven(bound: Scalar, discount: Discount, values: PerState, rewards: Array) -> Flag:
    """Whether `bound` says anything. At γ = 1 an iteration can settle on values that still grow."""
    scale = jnp.maximum(max_of(jnp.abs(values)), max_of(jnp.abs(rewards)))
    return jnp.isfinite(bound) & (~discount.is_one | (bound <= _LOOSEST_PROOF * scale))
