"""Splitting independent rows of work over the devices of a mesh."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AxisType, Mesh, PartitionSpec
from jaxtyping import Array, PyTree


def automatic(mesh: Mesh) -> Mesh:
    """The caller's mesh as `entry_point` presents it: with no sharding in the types of arrays."""
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}.")
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def split_rows(
    function: Callable[[PyTree, PyTree], PyTree], rows: PyTree, shared: PyTree, mesh: Mesh | None
) -> PyTree:
    """`function(rows, shared)`, with each device taking a share of the leading axis of `rows`.

    Every device gets the whole result, so any host can read it.
    """
    if mesh is None:
        return function(rows, shared)
    mesh, count = automatic(mesh), len(jax.tree.leaves(rows)[0])

    def pad(leaf: Array) -> Array:
        return jnp.pad(leaf, [(0, -count % mesh.size)] + [(0, 0)] * (leaf.ndim - 1), mode="edge")

    def on_device(rows: PyTree, shared: PyTree) -> PyTree:
        return lax.all_gather(function(rows, shared), mesh.axis_names, tiled=True)

    specs = PartitionSpec(mesh.axis_names), PartitionSpec()
    run = jax.shard_map(
        on_device, mesh=mesh, in_specs=specs, out_specs=PartitionSpec(), check_vma=False
    )
    return jax.tree.map(lambda leaf: leaf[:count], run(jax.tree.map(pad, rows), shared))
