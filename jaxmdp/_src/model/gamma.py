"""Reading the discount factor."""

from collections.abc import Callable
from contextvars import ContextVar

from jax.tree_util import Partial
from jaxtyping import PyTree

from jaxmdp._src.linear import Discount
from jaxmdp._src.support.arrays import as_floats, is_traced
from jaxmdp._src.support.snapshot import as_partial, is_library_function, snapshot
from jaxmdp._src.support.types import Input

_lent: ContextVar[Discount | None] = ContextVar("lent_discount", default=None)
"""The discount whose γ a user's function was given, while `taking_discount` traces it."""


def read_gamma(gamma: Input) -> Discount:
    """A concrete γ is checked now, and its complement is taken before anything is rounded."""
    if isinstance(gamma, Discount):
        return gamma
    if not isinstance(gamma, float):
        if (lent := _lent.get()) is not None and gamma is lent.given:
            return lent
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


def taking_discount(function: Callable[..., PyTree], *examples: PyTree) -> Partial:
    """`function(model, gamma, ...)` as a pytree that takes a `Discount`, as in `examples`, for γ.

    This package's functions take one as it is. A user's needs an array to do arithmetic on, and in
    float32 that has lost digits. They come back if the function passes that very array on to us.
    """
    bound = as_partial(function)
    return bound if is_library_function(function) else snapshot(Partial(_lend, bound), *examples)


def _lend(function: Partial, model: PyTree, discount: Discount, *rest: PyTree) -> PyTree:
    with _lent.set(discount):
        return function(model, discount.given, *rest)
