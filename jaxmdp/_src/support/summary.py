"""Short plain-text summaries of results."""

from typing import Any

import jax
import numpy as np

_FEW_ENTRIES = 8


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
