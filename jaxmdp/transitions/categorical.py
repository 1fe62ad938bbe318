"""Drawing from many discrete distributions at once, by bisection on integer thresholds.

Probabilities are counted in units of 2⁻³¹, so their running sums are exact and an outcome of
probability zero is never drawn.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from jaxmdp.support.arrays import take
from jaxmdp.support.types import pytree

_UNITS = 2**31


@pytree
class Categorical:
    """One distribution for each row."""

    thresholds: UInt32[Array, "R K"]

    @classmethod
    def of_rows(cls, probabilities: Float[Array, "R K"]) -> "Categorical":
        sums = jnp.cumsum(to_units(probabilities), axis=-1, dtype=jnp.uint32)
        # The last possible outcome takes up what rounding left over.
        return cls(jnp.where(sums == sums[:, -1:], jnp.uint32(_UNITS), sums))

    def draw(self, bits: UInt32[Array, "N"], rows: Int[Array, "N"]) -> Int[Array, "N"]:
        width = self.thresholds.shape[1]
        start = rows * width
        return (
            bisect(self.thresholds.ravel(), start, start + width - 1, to_level(bits), width) - start
        )


def to_units(probabilities: Float[Array, "..."]) -> UInt32[Array, "..."]:
    return jnp.rint(probabilities * float(_UNITS)).astype(jnp.uint32)


def to_level(bits: UInt32[Array, "N"]) -> UInt32[Array, "N"]:
    """Uniform on the units of probability."""
    return bits >> 1


def bisect(
    thresholds: UInt32[Array, "E"],
    first: Int[Array, "N"],
    last: Int[Array, "N"],
    level: UInt32[Array, "N"],
    longest: int,
) -> Int[Array, "N"]:
    """The first index from `first` whose threshold is over `level`, or else `last`."""
    depth = (longest - 1).bit_length()

    def halve(step: Array, position: Array) -> Array:
        ahead = jnp.minimum(position + (jnp.int32(1) << (depth - 1 - step)), last)
        passed = take(thresholds, jnp.maximum(ahead - 1, 0)) <= level
        return jnp.where(passed, ahead, position)

    return lax.fori_loop(jnp.int32(0), jnp.int32(depth), halve, first)
