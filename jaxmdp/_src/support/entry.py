"""The `jax.jit` of every public function. It hides the caller's mesh from the code inside.

JAX puts sharding in an array's type, and a loop or a branch must keep its types. Rather than cast
at every loop, the arguments lose those types once, here, and the results get them back.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from jaxmdp._src.support import staging
from jaxmdp._src.support.arrays import is_traced, on_current_mesh


def entry_point(
    function: Any = None, /, *, work: Callable[..., float] | None = None, **options: Any
) -> Any:
    """Like `jax.jit`, and also right under `jax.shard_map`, `jax.set_mesh` and `jax_debug_nans`.

    An eager call for which `work(*arguments)` counts over `LONG_WORK` transitions is not compiled
    as a whole, so that the loops in it that come from `staging` can run in stages.
    """
    if function is None:
        return partial(entry_point, work=work, **options)

    @partial(jax.jit, **options)
    @wraps(function)
    def compiled(*arguments: Any, **keywords: Any) -> PyTree:
        leaves, structure = jax.tree.flatten((arguments, keywords))

        def of_arrays(arrays: dict[int, Array]) -> PyTree:
            given, named = jax.tree.unflatten(
                structure, (dict(enumerate(leaves)) | arrays).values()
            )
            return function(*given, **named)

        return without_mesh(of_arrays, {i: x for i, x in enumerate(leaves) if is_traced(x)})

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> PyTree:
        is_long = work is not None and work(*arguments) > staging.LONG_WORK
        run = function if is_long and staging.is_eager(arguments, keywords) else compiled
        if not jax.debug_nans.value or is_traced(arguments, keywords):
            return run(*arguments, **keywords)
        # NaN is padding here, or a signal that the public function turns into a clearer error.
        with jax.debug_nans(False):
            return run(*arguments, **keywords)

    call.eval_shape = compiled.eval_shape  # type: ignore[attr-defined]
    return call


def without_mesh[T](function: Callable[[PyTree], T], arrays: PyTree) -> T:
    """`function(arrays)`, traced on types that say nothing of devices."""
    types = [jax.typeof(leaf) for leaf in jax.tree.leaves(arrays)]
    meshes = [jax.sharding.get_abstract_mesh(), *(kind.sharding.mesh for kind in types)]
    if not (mesh := next((mesh for mesh in meshes if not mesh.empty), None)):
        return function(arrays)
    if mesh.explicit_axes:
        with jax.sharding.use_abstract_mesh(mesh):
            arrays = jax.tree.map(on_current_mesh, arrays)
        whole = NamedSharding(mesh, PartitionSpec())
        function = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=whole)
    if not (axes := frozenset().union(*(kind.mat.varying for kind in types))):
        return function(arrays)

    def hide(leaf: Array) -> Array:
        # The transpose of this cast sums the devices' gradients of an array that they share.
        leaf = lax.pcast(leaf, tuple(axes - jax.typeof(leaf).mat.varying), to="varying")
        return _relabel_p.bind(leaf, axes=axes)

    def reveal(leaf: Array) -> Array:
        return _relabel_p.bind(leaf, axes=axes - jax.typeof(leaf).mat.varying)

    return jax.tree.map(reveal, function(jax.tree.map(hide, arrays)))


def _relabelled(kind: Any, *, axes: frozenset) -> Any:
    return kind.update(manual_axis_type=kind.mat.update(varying=kind.mat.varying ^ axes))


_relabel_p = Primitive("relabel_varying_axes")
"""The identity, but its type varies along each of the mesh's `axes` if its argument's does not."""
_relabel_p.def_abstract_eval(_relabelled)
ad.deflinear2(_relabel_p, lambda cotangent, _, *, axes: [_relabel_p.bind(cotangent, axes=axes)])
batching.defvectorized(_relabel_p)
mlir.register_lowering(_relabel_p, lambda _, leaf, *, axes: [leaf])
