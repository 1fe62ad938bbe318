"""Reading the discount factor."""

from collections.abc import Callable
from contextvars import ContextVar

from jax.tree_util import Partial
from jaxtyping import PyTree

from jaxmdp._src.linear import Discount
from jaxmdp._src.support.arrays import as_floats, is_traced
from jaxmdp._src.support.snapshot import as_partial, is_library_function, snapshot
from jaxmdp._src.support.types import Input

_current: ContextVar[Discount | None] = ContextVar("current_discount", default=None)
"""The exact discount behind the γ that a user's function is being traced with.

It cannot be an argument, because the function passes on only that γ, which must be a plain array.
"""


def read_gamma(gamma: Input) -> Discount:
    """A concrete γ is checked now, and its complement is taken before anything is rounded."""
    if isinstance(gamma, Discount):
        return gamma
    if not isinstance(gamma, float):
        if (current := _current.get()) is not None and gamma is current.given:
            return current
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

    This package's functions take one as it is. A user's function gets γ as an array, which float32
    has rounded. If it passes that same array on to this package, `read_gamma` finds the exact one.
    """
    bound = as_partial(function)
    return bound if is_library_function(function) else snapshot(Partial(_call, bound), *examples)


def _call(function: Partial, model: PyTree, discount: Discount, *rest: PyTree) -> PyTree:
    with _current.set(discount):
        return function(model, discount.given, *rest)
