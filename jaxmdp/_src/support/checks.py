"""The failure rule: concrete input raises, and traced input turns its batch member into NaN."""

import math
import operator
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from jaxmdp._src.support.arrays import as_array, is_float, is_traced
from jaxmdp._src.support.types import Input

MAX_RESULT_BYTES = 2**34
"""A request whose result alone is larger than this is refused before any work."""
MOST_STEPS = 10**8
"""The longest horizon, history or run of an optimiser."""


class ConvergenceError(ValueError):
    """There is no finite answer, or it could not be found to the accuracy promised.

    Example:
        >>> import jaxmdp as jm
        >>> try:
        ...     jm.values(jm.MRP([[1.0]], [1]), 1)
        ... except jm.ConvergenceError as error:
        ...     print(str(error)[:32])
        At gamma = 1, state 0 never ends
    """


def require(
    holds: Bool[Array, "..."] | Any, complaint: Callable[..., str], about: PyTree = None
) -> Any:
    """Raise `complaint(*index)` at the first False entry. If traced, return whether all hold.

    Under a bare `grad`, comparing tracers gives concrete booleans, so say what they are `about`.
    """
    if is_traced(holds, about):
        return jnp.all(holds)
    holds = np.asarray(holds)
    if not holds.all():
        raise ValueError(complaint(*map(int, np.unravel_index(holds.argmin(), holds.shape))))
    return True


def poison(tree: PyTree, valid: Any) -> PyTree:
    """Unless `valid`, turn floats into NaN, integers into −1 and booleans into False."""
    if valid is True:
        return tree

    def spoil(leaf: Any) -> Array:
        leaf = jnp.asarray(leaf)
        if is_float(leaf):
            # A product spoils the gradient too, where a select would leave a plausible zero.
            # The sum is for a one-hot array, whose products XLA rewrites as selects.
            factor = jnp.where(valid, 1, jnp.nan).astype(leaf.dtype)
            return leaf * factor + (factor - 1)
        return leaf & valid if leaf.dtype == bool else jnp.where(valid, leaf, -1)

    return jax.tree.map(spoil, tree)


def looks_poisoned(array: Array) -> Bool[Array, ""]:
    is_signed = jnp.issubdtype(jnp.result_type(array), jnp.signedinteger)
    return jnp.any(array == -1 if is_signed else jnp.isnan(array))


def has_failed(result: Array) -> bool:
    """Whether `result` is concrete and poisoned, so that its caller should raise."""
    return not isinstance(result, jax.core.Tracer) and bool(np.isnan(np.asarray(result)).any())


def check_count(value: Any, name: str, minimum: int = 0, maximum: float = math.inf) -> int:
    """`value` as a Python integer. Counts set shapes, so they cannot be traced."""
    if is_traced(value):
        raise TypeError(f"{name} cannot be traced. Pass a Python integer, or mark it static.")
    if isinstance(value, bool | float) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}.")
    if value > maximum:
        raise ValueError(f"{name} is {value:,}, over the limit of {maximum:,}.")
    return operator.index(value)


def check_choice(value: str, name: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_shape(array: Any, name: str, *shapes: tuple[int, ...], hint: str = "") -> None:
    if array.shape not in shapes:
        expected = " or ".join(map(str, dict.fromkeys(shapes)))
        raise ValueError(f"{name} must have shape {expected}, not {array.shape}. {hint}".strip())


def check_fits(what: str, shape: tuple[int, ...], itemsize: int, advice: str) -> None:
    size = math.prod(shape) * itemsize
    if size > MAX_RESULT_BYTES:
        raise ValueError(
            f"{what} of shape {shape} would take {size / 1e9:,.0f} GB, over the limit of "
            f"{MAX_RESULT_BYTES / 1e9:.0f} GB. {advice}"
        )


def check_entries(array: Any, name: str, holds: Any, rule: str) -> Any:
    """`require` for each entry of an argument. The error is "name[i] is x. It must be `rule`."."""
    return require(
        holds, lambda *i: f"{name}{list(i) or ''} is {array[i]}. It must be {rule}.", array
    )


def check_finite(array: Any, name: str, unless: Any = False) -> Any:
    rule = "finite. In place of -inf, give a large penalty, such as -1e9"
    return check_entries(array, name, (abs(array) < np.inf) | unless, rule)


def check_not_negative(array: Any, name: str) -> Any:
    return check_entries(array, name, (array >= 0) & (array < np.inf), "finite and not negative")


def check_unit_interval(array: Any, name: str) -> Any:
    return check_entries(array, name, (array >= 0) & (array <= 1), "between 0 and 1")


def check_indices(array: Any, name: str, count: int, kind: str = "state") -> Any:
    rule = f"an index, and {kind}s run from 0 to {count - 1}"
    return check_entries(array, name, (array >= 0) & (array < count), rule)


def read_flags(flags: Input, name: str) -> tuple[Any, Any]:
    """Booleans, which may be written as 0 and 1, and whether they were."""
    if (given := as_array(flags, name)).dtype == bool:
        return given, True
    return given != 0, check_entries(given, name, (given == 0) | (given == 1), "a boolean")
