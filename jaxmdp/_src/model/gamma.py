"""Reading the discount factor."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from jaxmdp._src.linear import Discount
from jaxmdp._src.support.arrays import as_floats, is_traced
from jaxmdp._src.support.types import Input

_known: ContextVar[Discount | None] = ContextVar("known_discount", default=None)


def read_gamma(gamma: Input) -> Discount:
    """A concrete γ is checked now, and its complement is taken before anything is rounded."""
    if not isinstance(gamma, float):
        if (known := _known.get()) is not None and gamma is known.given:
            return known
        gamma = as_floats(gamma, "gamma")
        if gamma.shape:
            raise ValueError(
                f"gamma must be a scalar, not an array of shape {gamma.shape}. "
                "For several gammas use jaxmdp.sweep or jax.vmap."
            )
        if is_traced(gamma):
            return Discount.of(gamma)
    gamma = float(gamma)
    if not 0 <= gamma <= 1:
        raise ValueError(f"gamma must be between 0 and 1, not {gamma}.")
    return Discount.of(gamma)


@contextmanager
def remembering(discount: Discount) -> Iterator[None]:
    """Let `read_gamma` find the exact complement of `discount.given`.

    `sweep` has to hand the caller's function a plain array, which in float32 has lost it.
    """
    token = _known.set(discount)
    try:
        yield
    finally:
        _known.reset(token)
