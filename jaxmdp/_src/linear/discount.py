"""The discount factor, held so that float32 loses none of its digits."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmdp._src.linear.tuning import NEAR_ONE
from jaxmdp._src.support.arrays import default_float, is_traced
from jaxmdp._src.support.checks import poison
from jaxmdp._src.support.derivatives import with_derivative
from jaxmdp._src.support.types import Flag, Scalar, pytree, static


@pytree
class Discount:
    """γ and 1 − γ. In float32, 0.9999 is 1.7e-8 off, which is 1.7e-4 of its distance from 1."""

    given: Scalar
    distance: Scalar
    """1 − γ, taken before γ was rounded."""
    near_one: bool = static(default=True)
    """False when 1 − γ is known to be at least `NEAR_ONE`, which spares compiling for γ = 1."""
    remainder: Scalar | None = None
    """What float32 still loses of γ. A reward 70 steps away would magnify it 70 times."""
    is_traced: bool = static(default=False)
    """Whether `near_one` is true only because γ is not known."""

    @classmethod
    def of(cls, gamma: Any) -> "Discount":
        """From a float or a float64 NumPy array, whose digits are kept, or a traced array."""
        is_concrete = isinstance(gamma, float) or not is_traced(gamma)
        is_near = 1 - gamma < NEAR_ONE if is_concrete else True
        near_one = is_near if isinstance(is_near, bool) else bool(np.any(is_near))
        if default_float() == np.float64:
            return cls(gamma, 1 - gamma, near_one, None, not is_concrete)
        if not is_concrete:
            return cls(gamma, 1 - gamma, near_one, jnp.zeros(gamma.shape), True)
        from_zero = np.float64(gamma) - np.float32(gamma)
        from_one = np.float32(1 - gamma) - np.float64(1 - gamma)
        remainder: Any = np.float32(np.where(gamma > 0.5, from_one, from_zero))
        return cls(gamma, 1 - gamma, near_one, remainder)

    @property
    def gamma(self) -> Scalar:
        """γ, from whichever of the two rounded numbers holds it more precisely."""
        if self.remainder is None:
            return self.given
        closer = jnp.where(self.given > 0.5, 1 - self.distance, self.given)
        return with_derivative(closer + self.remainder, self.given)

    @property
    def complement(self) -> Scalar:
        """1 − γ."""
        if self.remainder is None or not isinstance(self.given, jax.Array):
            return self.distance
        return jnp.where(self.given > 0.5, self.distance, 1 - self.given) - self.remainder

    @property
    def is_one(self) -> Flag:
        return jnp.asarray(self.near_one and self.distance == 0)

    @property
    def is_near_one(self) -> Flag:
        return jnp.asarray(self.near_one and self.distance < NEAR_ONE)

    @property
    def is_valid(self) -> Flag:
        return jnp.asarray((self.given >= 0) & (self.distance >= 0))

    def below_one(self) -> "Discount":
        """The same, for code that is run only if γ is not near 1."""
        return replace(self, near_one=False, is_traced=False)

    def checked(self) -> "Discount":
        """This discount as arrays of the default float, and NaN if γ is outside [0, 1]."""
        pair = jnp.asarray(self.given, float), jnp.asarray(self.distance, float)
        given, distance = poison(pair, self.is_valid)
        return replace(self, given=given, distance=distance)
