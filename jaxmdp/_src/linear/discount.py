"""The discount factor, held so that rounding keeps its distance from 1."""

import jax.numpy as jnp

from jaxmdp._src.support.checks import poison
from jaxmdp._src.support.derivatives import with_derivative
from jaxmdp._src.support.types import Flag, Scalar, pytree, static

DELICATE = 5e-6
"""With 1 − γ under this, a plain float64 residual cannot certify the default accuracy."""


@pytree
class Discount:
    """γ and 1 − γ. In float32, 0.9999 is 1.7e-8 off, which is 1.7e-4 of its complement."""

    given: Scalar
    complement: Scalar
    near_one: bool = static(default=True)
    """False when 1 − γ is known to be at least `DELICATE`, which spares compiling for γ = 1."""

    @property
    def gamma(self) -> Scalar:
        """γ, taken from whichever of the two numbers holds it more precisely."""
        return with_derivative(
            jnp.where(self.given > 0.5, 1 - self.complement, self.given), self.given
        )

    @property
    def is_one(self) -> Flag:
        return jnp.asarray(self.near_one and self.complement == 0)

    @property
    def is_delicate(self) -> Flag:
        return jnp.asarray(self.complement < DELICATE)

    @property
    def is_valid(self) -> Flag:
        return jnp.asarray((self.given >= 0) & (self.complement >= 0))

    def checked(self) -> "Discount":
        """This discount as arrays of the default float, and NaN if γ is outside [0, 1]."""
        pair = jnp.asarray(self.given, float), jnp.asarray(self.complement, float)
        given, complement = poison(pair, self.is_valid)
        return Discount(given, complement, self.near_one)
