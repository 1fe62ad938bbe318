"""Drawing from many discrete distributions at once, by bisection on integer thresholds.

Probabilities are counted in units of 2⁻³¹, so their running sums are exact and an outcome of
probability zero is never drawn.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from jaxmdp._src.support.arrays import take
from jaxmdp._src.support.types import pytree

_UNITS = 2**31
_FEW = 8
"""Up to this many thresholds, comparing with them all is quicker than bisection."""

type Draw = Callable[[UInt32[Array, "N"], Int[Array, "N"]], Int[Array, "N"]]
"""(random bits, rows) -> outcomes."""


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
        return self._outcome_at(to_level(bits), rows)

    def indexed(self) -> Draw:
        """`draw` for many calls. It is quicker if every row has only a few possible outcomes."""
        count, width = self.thresholds.shape
        if width <= 2 * _FEW:
            return self.draw
        every_row = jnp.arange(count, dtype=jnp.int32)

        def next_possible(level: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
            outcomes = self._outcome_at(level, every_row)
            level = take(self.thresholds.ravel(), every_row * width + outcomes)
            return level, (level, outcomes)

        reached, listed = lax.scan(next_possible, jnp.zeros(count, jnp.uint32), length=_FEW)
        short, outcomes = Categorical(listed[0].T), listed[1].T.ravel()
        is_complete = (reached == jnp.uint32(_UNITS)).all()

        def from_list(bits: Array, rows: Array) -> Array:
            return take(outcomes, rows * _FEW + short.draw(bits, rows))

        return lambda bits, rows: lax.cond(is_complete, from_list, self.draw, bits, rows)

    def _outcome_at(self, level: UInt32[Array, "N"], rows: Int[Array, "N"]) -> Int[Array, "N"]:
        width = self.thresholds.shape[1]
        if width > _FEW:
            start = rows * width
            return bisect(self.thresholds.ravel(), start, start + width - 1, level, width) - start
        row = take(self.thresholds, rows)
        passed = ((row[:, k] <= level).astype(jnp.int32) for k in range(width - 1))
        return sum(passed, jnp.zeros_like(rows))


def draw_one(bits: UInt32[Array, ""], probabilities: Float[Array, "K"]) -> Int[Array, ""]:
    """One outcome of a single distribution."""
    thresholds = Categorical.of_rows(lax.stop_gradient(probabilities)[None]).thresholds[0]
    return (thresholds <= to_level(bits)).sum(dtype=jnp.int32)


def to_units(probabilities: Float[Array, "..."]) -> UInt32[Array, "..."]:
    return jnp.rint(probabilities * float(_UNITS)).astype(jnp.uint32)


def to_level(bits: UInt32[Array, "N"]) -> UInt32[Array, "N"]:
    """Uniform on the units of probability."""
    return bits >> 1


def rehashed(bits: UInt32[Array, "N"]) -> UInt32[Array, "N"]:
    """Bits for a further draw: a permutation of all words, by MurmurHash3's finaliser."""
    bits += jnp.uint32(0x9E3779B9)
    for shift, multiplier in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        bits = (bits ^ (bits >> shift)) * jnp.uint32(multiplier)
    return bits ^ (bits >> 16)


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
