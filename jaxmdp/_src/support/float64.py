"""Running a routine in float64, whatever JAX's setting.

A solve near γ = 1 loses a factor 1 / (1 − γ) of its digits, more than float32 can spare.
`jax.enable_x64` does not survive a caller's `jit` or `vmap`, so the routine hides inside a
primitive, which is traced only when it is lowered. By then every `vmap` has been applied and the
platform is known, so the routine can also choose an algorithm for its whole batch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import batching, mlir
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from jaxmdp._src.support import mappings
from jaxmdp._src.support.arrays import cast_floats, default_float, is_float
from jaxmdp._src.support.batch import Batch, map_range, when
from jaxmdp._src.support.derivatives import with_derivative
from jaxmdp._src.support.entry import without_mesh
from jaxmdp._src.support.platform import Platform
from jaxmdp._src.support.staging import is_eager
from jaxmdp._src.support.types import Flag, pytree

_LARGE_ARRAY = 4096


class Routine(Protocol):
    """Maps a batch to results that have its leading axes. It is hashed, like a static argument."""

    def __call__(self, batch: Batch, platform: Platform) -> PyTree: ...


@pytree
class KeepDtype:
    """Arrays that enter a routine as they are, without a float64 copy."""

    arrays: PyTree


def float64_primitive(name: str, batch_rule: Callable[..., tuple] | None = None) -> Primitive:
    """A primitive that runs a `Routine` in float64. It has no derivative rules.

    A `batch_rule(leaves, axes, **params)` replaces the default, which adds one leading axis.
    """
    primitive = Primitive(name)
    primitive.multiple_results = True

    def result_types(*leaves: Any, depth: int, results: tuple, **_: Any) -> list:
        sizes, mesh = Batch.of(leaves, depth).sizes, jax.sharding.get_abstract_mesh()
        whole = NamedSharding(mesh, PartitionSpec())
        return [ShapedArray(sizes + shape, dtype, sharding=whole) for shape, dtype in results]

    def add_batch_axis(leaves: list[Array], axes: list, *, depth: int, **params: Any) -> tuple:
        results = primitive.bind(*with_batch_axis(leaves, axes), depth=depth + 1, **params)
        return results, [0] * len(results)

    def batch(_: Any, leaves: list[Array], axes: list, **params: Any) -> tuple:
        if all(axis is None for axis in axes):
            return primitive.bind(*leaves, **params), [None] * len(params["results"])
        return (batch_rule or add_batch_axis)(leaves, axes, **params)

    def run_eagerly(*leaves: Array, **params: Any) -> list[Array]:
        # To find a NaN, JAX would call this again without `jit`, and so on for ever.
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            return jax.jit(partial(primitive.bind, **params))(*leaves)

    primitive.def_impl(run_eagerly)
    primitive.def_abstract_eval(result_types)
    batching.fancy_primitive_batchers[primitive] = batch
    mlir.register_lowering(primitive, partial(_lower, on_cpu=False))
    mlir.register_lowering(primitive, partial(_lower, on_cpu=True), platform="cpu")
    return primitive


def _lower(context: Any, *leaves: Any, on_cpu: bool, **params: Any) -> Any:
    if on_cpu:
        mappings.watch.make_room()
    module, index = context.module_context, context.dim_var_values
    if index and not jax.enable_x64.value:
        # A program for several platforms passes its platform's index to every function in it, as
        # the default integer. That widens here, so no function lowered outside can be reused.
        wide = ir.RankedTensorType.get((), ir.IntegerType.get_signless(64))
        context = context.replace(
            dim_var_values=[stablehlo.convert(wide, value) for value in index],
            module_context=module.replace(lowering_cache={}, cached_primitive_lowerings={}),
        )
    with jax.enable_x64():
        run = partial(_run, platform=Platform.of(context, on_cpu=on_cpu))
        return mlir.lower_fun(run, multiple_results=True)(context, *leaves, **params)


def with_batch_axis(leaves: list[Array], axes: list[int | None]) -> list[Array]:
    return [
        jnp.expand_dims(leaf, 0) if axis is None else jnp.moveaxis(leaf, axis, 0)
        for leaf, axis in zip(leaves, axes, strict=True)
    ]


def types_of(results: PyTree) -> tuple:
    return tuple((leaf.shape, np.dtype(leaf.dtype)) for leaf in jax.tree.leaves(results))


def bind[T](primitive: Primitive, routine: Routine, arguments: PyTree, like: T) -> T:
    """Apply a `float64_primitive`. One member's results have the shapes and dtypes of `like`."""
    leaves, structure = jax.tree.flatten(arguments)
    params = {"routine": routine, "structure": structure, "depth": 0, "results": types_of(like)}
    outputs = without_mesh(
        lambda arrays: primitive.bind(*arrays, **params), [jnp.asarray(leaf) for leaf in leaves]
    )
    return jax.tree.unflatten(jax.tree.structure(like), outputs)


def in_float64[T](function: Callable[..., T], *arguments: PyTree, chunk: int | None = None) -> T:
    """`function(*arguments)` in float64, rounded to the default float, with no derivative.

    `function` must not close over arrays. Under `vmap` a CPU runs `chunk` members at a time.
    """
    arguments = lax.stop_gradient(cast_floats(arguments, default_float()))
    if is_eager(arguments):  # With no transform to survive, its loops are free to run in stages.
        dtype = default_float()
        with jax.enable_x64():
            return cast_floats(function(*_widen(arguments)), dtype)
    return bind(routine_p, Memberwise(function, chunk, True), arguments, _like(function, arguments))


def run_routine[T](routine: Routine, arguments: PyTree, *, like: T) -> T:
    """`in_float64` for a routine that sees the whole batch. Each member gives results `like` so."""
    return bind(
        routine_p, routine, lax.stop_gradient(cast_floats(arguments, default_float())), like
    )


def rarely[T](
    flag: Flag,
    function: Callable[..., T],
    *arguments: PyTree,
    otherwise: T,
    chunk: int | None = None,
) -> T:
    """`in_float64` if `flag` holds for any member of a batch. It may be compiled only then."""
    routine = _Rare(Memberwise(function, chunk, unpacks=True), types_of(otherwise))
    arguments = lax.stop_gradient(arguments)
    return when(flag, lambda: run_routine(routine, arguments, like=otherwise), otherwise)


def _like[T](function: Callable[..., T], arguments: PyTree) -> T:
    dtype = default_float()
    with jax.enable_x64():
        shapes = jax.eval_shape(lambda arguments: _jitted(function)(*_widen(arguments)), arguments)
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, dtype if is_float(leaf) else leaf.dtype),
        shapes,
    )


def with_float64_value[T](function: Callable[..., T], *arguments: PyTree) -> T:
    """`function(*arguments)` in float64, with derivatives in the default float."""
    if is_eager(arguments):
        return in_float64(function, *arguments)
    plain = function(*arguments)
    if default_float() == np.float64:
        return plain
    return with_derivative(in_float64(function, *arguments), plain)


def _widen(tree: PyTree) -> PyTree:
    return jax.tree.map(
        lambda node: node if isinstance(node, KeepDtype) else cast_floats(node, np.float64),
        tree,
        is_leaf=lambda node: isinstance(node, KeepDtype),
    )


def _run(
    *leaves: Array, routine: Routine, structure: Any, depth: int, results: tuple, platform: Platform
) -> list[Array]:
    # XLA would otherwise spend seconds folding a model that the caller's `jit` closed over.
    guarded = [lax.optimization_barrier(x) if x.size > _LARGE_ARRAY else x for x in leaves]
    batch = Batch.of(_widen(structure.unflatten(guarded)), depth)
    if not len(batch):
        return [jnp.zeros(batch.sizes + shape, dtype) for shape, dtype in results]
    outputs = jax.tree.leaves(routine(batch, platform))
    return [output.astype(dtype) for output, (_, dtype) in zip(outputs, results, strict=True)]


@cache
def _jitted[T](function: Callable[..., T]) -> Callable[..., T]:
    """One `jit` for each function, so that finding its shapes and lowering it share a trace."""
    return jax.jit(function)


@dataclass(frozen=True)
class Memberwise:
    """The routine that calls `function` on each member: `chunk` at a time, on a CPU."""

    function: Callable[..., PyTree]
    chunk: int | None = None
    unpacks: bool = False
    """Whether a member is a tuple of arguments."""

    def __call__(self, batch: Batch, platform: Platform) -> PyTree:
        def run(member: PyTree) -> PyTree:
            return _jitted(self.function)(*(member if self.unpacks else [member]))

        chunk = self.chunk if batch.sizes and platform.on_cpu else None
        if chunk is None or 1 < len(batch) <= chunk:
            return batch.vmap(run)
        return batch.map_groups(
            lambda group: map_range(lambda member: run(group[member]), len(group), chunk),
            within=range(len(batch.sizes)),
        )


@dataclass(frozen=True)
class _Rare:
    routine: Routine
    results: tuple

    def __call__(self, batch: Batch, platform: Platform) -> PyTree:
        like = [jnp.zeros(batch.sizes + shape, dtype) for shape, dtype in self.results]
        return platform.deferred(self.routine, _widen(like), batch)


routine_p = float64_primitive("float64_routine")
