"""Turning users' numbers into arrays, and the few array idioms that the layers share."""

from functools import partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree, Shaped

from jaxmdp._src.support.subnormal import is_subnormal
from jaxmdp._src.support.types import Input

_ALIGNMENT = 64


def default_float() -> np.dtype:
    """float32, or float64 where JAX has it enabled."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def is_traced(*trees: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_staged() -> bool:
    """Whether a caller's `jit` is tracing, so that even concrete arguments give traced results."""
    return is_traced(_nothing())


@jax.jit
def _nothing() -> Array:
    return jnp.zeros(())


def namespace(*trees: PyTree) -> ModuleType:
    """NumPy for concrete data, so that checks run at once, in float64 and without compiling."""
    return jnp if is_traced(*trees) else np


def on_current_mesh(array: Array) -> Array:
    """Any operation puts an array on the mesh. Off it, JAX cannot type a batch of its gradients."""
    is_off = (
        jax.sharding.get_abstract_mesh().explicit_axes and jax.typeof(array).sharding.mesh.empty
    )
    return array[None][0] if is_off else array


def as_array(data: Input, name: str) -> Any:
    """`data` as a NumPy array of real numbers, or as a JAX array if it is traced."""
    if isinstance(data, jax.core.Tracer):
        return on_current_mesh(data)
    if hasattr(data, "todense"):
        raise TypeError(f"{name} cannot be a sparse {type(data).__name__}. Pass its .todense().")
    if np.ma.is_masked(data):
        raise ValueError(f"{name} has masked entries. Fill them in first.")
    try:
        array = np.asarray(data)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(data)
    except ValueError as error:
        raise ValueError(f"{name} must be rectangular, but its rows differ in length.") from error
    if array.dtype.kind in "biuf":
        return array
    # Fractions and nullable columns arrive as objects, and bfloat16 as raw bytes.
    if array.dtype.kind in "OV" and array.dtype.names is None and data is not None:
        try:
            return array.astype(np.float64)
        except TypeError, ValueError:
            if array.ndim:
                cells = [_as_number(cell, name) for cell in array.flat]
                stacked = as_array(cells, name)
                return stacked.reshape(array.shape + stacked.shape[1:])
    raise TypeError(f"{name} must hold real numbers, not {type(data).__name__} of {array.dtype}.")


def _as_number(cell: Any, name: str) -> Any:
    """One cell of an object array: a number, a missing value, or a whole array."""
    if isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0:
        return cell
    # pandas.NA answers a comparison with itself.
    if cell is None or type(cell == cell) not in (bool, np.bool_):
        return np.nan
    try:
        return float(cell)
    except TypeError, ValueError:
        raise TypeError(
            f"{name} must hold real numbers, but it has the cell {cell!r}. If that is a label, "
            "move its column to the index, or drop it."
        ) from None


def as_floats(data: Input, name: str) -> Any:
    """Like `as_array`, in float64 while concrete and in JAX's default float when traced."""
    array = as_array(data, name)
    return array.astype(default_float()) if is_traced(array) else np.asarray(array, np.float64)


def is_integer(array: Any) -> bool:
    return array.dtype.kind in "iu"


def is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def to_host(tree: PyTree) -> PyTree:
    """Concrete arrays back in NumPy, where work on them stays concrete even inside `jit`."""
    return jax.tree.map(lambda leaf: leaf if is_traced(leaf) else np.asarray(leaf), tree)


def to_device(tree: PyTree) -> PyTree:
    """JAX arrays in the default float. Concrete data stays concrete, even inside `jit`."""
    leaves, structure = jax.tree.flatten(tree)
    concrete = {
        index: leaf.astype(default_float(), copy=False) if is_float(leaf) else leaf
        for index, leaf in enumerate(leaves)
        if not isinstance(leaf, jax.core.Tracer)
    }
    with jax.ensure_compile_time_eval():
        moved = jax.device_put(concrete)
    return jax.tree.unflatten(structure, [moved.get(i, leaf) for i, leaf in enumerate(leaves)])


def divide_rows(table: Float[Any, "*N K"], totals: Float[Any, "*N"]) -> Float[Any, "*N K"]:
    """A new table. A concrete one is in the default float, and aligned so that JAX can adopt it."""
    if not (isinstance(table, np.ndarray) and isinstance(totals, np.ndarray)):
        table = jnp.asarray(table)
        scaled = table / totals[..., None]
        return jnp.where(is_subnormal(table), table, scaled) if table.itemsize == 4 else scaled
    size = table.size * default_float().itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    aligned = memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(default_float())
    return np.divide(table, totals[..., None], out=aligned.reshape(table.shape))


def sum_rows(table: Shaped[Any, "*N K"]) -> Shaped[Any, "*N"]:
    """NumPy's own `sum` is several times slower along a short last axis."""
    return np.einsum("...k->...", table) if isinstance(table, np.ndarray) else table.sum(axis=-1)


def cast_floats(tree: PyTree, dtype: Any) -> PyTree:
    def cast(leaf: Any) -> Array:
        leaf = jnp.asarray(leaf)
        return leaf.astype(dtype) if is_float(leaf) else leaf

    return jax.tree.map(cast, tree)


def matmul(left: Float[Array, "..."], right: Float[Array, "..."]) -> Float[Array, "..."]:
    """A product that accelerators may not round to TF32 or bfloat16."""
    # A CPU never does, and asking it not to, as JAX's setting may, takes ten times as long.
    exact = partial(jnp.matmul, precision=lax.Precision.HIGHEST)
    plain = partial(jnp.matmul, precision=lax.Precision.DEFAULT)
    return lax.platform_dependent(left, right, cpu=plain, default=exact)


def dot(left: Float[Array, "N"], right: Float[Array, "N"]) -> Float[Array, ""]:
    return jnp.vdot(left, right, precision=lax.Precision.HIGHEST)


def item(table: Shaped[Array, "N ..."], index: Any) -> Shaped[Array, "..."]:
    """`table[index]` for one index that is in range. It compiles to less than indexing does."""
    return lax.dynamic_index_in_dim(table, index, 0, False, allow_negative_indices=False)


def items(table: Shaped[Array, "N ..."], first: Any, count: int, axis: int = 0) -> Array:
    """`table[first : first + count]` along `axis`, moved back if it would pass the end."""
    return lax.dynamic_slice_in_dim(table, first, count, axis, allow_negative_indices=False)


def with_item(table: Shaped[Array, "N ..."], index: Any, value: Any) -> Shaped[Array, "N ..."]:
    """`table` with `value` at `index`, or with the rows of `value` from there on."""
    value = jnp.asarray(value, table.dtype)
    return lax.dynamic_update_index_in_dim(table, value, index, 0, allow_negative_indices=False)


def take(table: Shaped[Array, "N ..."], index: Int[Array, "..."]) -> Shaped[Array, "..."]:
    """`table[index]` for indices already known to be in range."""
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
