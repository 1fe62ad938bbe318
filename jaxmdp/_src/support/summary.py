"""How results present themselves: a short `repr`, help for each field, and declared axes."""

import inspect
import re
from collections.abc import Callable
from typing import Any, overload

import jax
import numpy as np

_FEW_ENTRIES = 8


@overload
def result[T](cls: type[T], /) -> type[T]: ...
@overload
def result[T](**axes: str | None) -> Callable[[type[T]], type[T]]: ...
def result(cls: Any = None, /, **axes: str | None) -> Any:
    """Decorate a named tuple that a public function returns.

    It gains a short `repr`, and each field takes its `help` from the docstring's `Attributes:`.

    Args:
        **axes: for `to_frame`, the axes that a field ends with: "S" or "S A", or None for one that
            has no place in a frame, such as a history. The fields not named are scalars.
    """

    def decorate(cls: Any) -> Any:
        if unknown := axes.keys() - set(cls._fields):
            raise TypeError(f"{cls.__name__} has no field {unknown.pop()!r}.")
        cls.__repr__ = summarize
        cls._axes = {name: axes.get(name, "") for name in cls._fields}
        section = inspect.cleandoc(cls.__doc__).partition("Attributes:\n")[2].split("\n\n")[0]
        for name, text in re.findall(r"^    (\w+): (.*(?:\n {5,}.*)*)", section, re.MULTILINE):
            getattr(cls, name).__doc__ = " ".join(text.split())
        return cls

    return decorate if cls is None else decorate(cls)


def describe(value: Any) -> str:
    """One line for an array of any size: its entries if they are few, else its shape and range."""
    if isinstance(value, jax.core.Tracer):
        return f"traced {value.dtype}{list(value.shape)}"
    if not isinstance(value, jax.Array | np.ndarray):
        leaves = jax.tree.leaves(value)
        is_container = any(isinstance(leaf, jax.Array) for leaf in leaves)
        return f"{type(value).__name__} of {len(leaves)} arrays" if is_container else repr(value)
    array = np.asarray(value)
    if array.size <= _FEW_ENTRIES:
        text = np.array2string(array, separator=", ", formatter={"float_kind": "{:.6g}".format})
        return " ".join(text.split())
    header = f"{array.dtype}{list(array.shape)}"
    if array.dtype == bool:
        return f"{header}, {array.sum():,} true"
    return f"{header} from {array.min():.6g} to {array.max():.6g}"


def summarize(result: Any) -> str:
    """The `repr` of a named tuple of arrays, one field to a line."""
    lines = (f"  {name}: {describe(value)}" for name, value in result._asdict().items())
    return "\n".join((type(result).__name__, *lines))
