"""How far rounding may take probabilities from a distribution, and how that is undone."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmdp._src.support.arrays import default_float, is_float, is_traced, namespace

_LARGEST_SLACK = 1e-3
_SIX_DECIMALS = 5e-7


def rounding(terms: int) -> float:
    """How far float32 rounding can move a sum of `terms` probabilities."""
    return float(np.finfo(np.float32).eps) * (4 + math.sqrt(terms))


def row_tolerance(terms: int, nonzero: Any) -> Any:
    """How far from 1 a sum may be, if its `nonzero` terms were also printed to six decimals."""
    return rounding(terms) + namespace(nonzero).minimum(_SIX_DECIMALS * nonzero, _LARGEST_SLACK)


def policy_tolerance(terms: int, dtype: Any) -> float:
    """The same for a policy or a start. In float32 their sums drift as an optimiser moves them."""
    is_coarse = jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits <= 32
    if is_coarse or default_float() == np.float32:
        return _LARGEST_SLACK
    return float(row_tolerance(terms, terms))


def clip_rounding(probabilities: Any, terms: int) -> Any:
    """Entries that are negative by rounding alone become 0, and keep their derivatives."""
    is_rounding = (probabilities < 0) & (probabilities >= -rounding(terms))
    if is_traced(probabilities):
        zeros = probabilities - lax.stop_gradient(probabilities)
        return jnp.where(is_rounding, zeros, probabilities)
    return np.where(is_rounding, 0, probabilities) if is_rounding.any() else probabilities


def is_clean(probabilities: Any) -> bool:
    """Whether they are concrete, and none is negative or too small for the default float."""
    if is_traced(probabilities):
        return False
    array = np.asarray(probabilities)
    is_small = array < (np.finfo(np.float32).tiny if default_float() == np.float32 else 0)
    return not (is_small.any() and (is_small & (array != 0)).any())


def clean_probabilities(probabilities: Any, terms: int) -> Any:
    """`clip_rounding`, after which no positive probability will round to 0 in float32."""
    clipped = clip_rounding(probabilities, terms)
    return clipped if is_traced(clipped) else keep_positive(clipped)


def keep_positive(array: Any) -> Any:
    """A concrete array whose tiniest positive entries are raised to the least float32."""
    if default_float() == np.float64 or not is_float(array):
        return array
    least = np.finfo(np.float32).smallest_subnormal
    is_lost = (array > 0) & (array < least)
    return np.where(is_lost, least, array) if is_lost.any() else array
