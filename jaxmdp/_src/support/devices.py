"""Splitting independent rows of work over the devices of a mesh."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, PyTree

AXIS = "devices"


def flat_mesh(mesh: Mesh) -> Mesh:
    """The same devices on one automatic axis, whatever axes the caller's mesh has."""
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}.")
    return Mesh(mesh.devices.ravel(), (AXIS,))


def split_rows(
    function: Callable[[PyTree, PyTree], PyTree], rows: PyTree, shared: PyTree, mesh: Mesh | None
) -> PyTree:
    """`function(rows, shared)`, with each device taking a share of the leading axis of `rows`.

    Every device gets the whole result, so any host can read it.
    """
    if mesh is None:
        return function(rows, shared)
    mesh, count = flat_mesh(mesh), len(jax.tree.leaves(rows)[0])

    def pad(leaf: Array) -> Array:
        return jnp.pad(leaf, [(0, -count % mesh.size)] + [(0, 0)] * (leaf.ndim - 1), mode="edge")

    def on_device(rows: PyTree, shared: PyTree) -> PyTree:
        return lax.all_gather(function(rows, shared), AXIS, tiled=True)

    specs = PartitionSpec(AXIS), PartitionSpec()
    run = jax.shard_map(
        on_device, mesh=mesh, in_specs=specs, out_specs=PartitionSpec(), check_vma=False
    )
    return jax.tree.map(lambda leaf: leaf[:count], run(jax.tree.map(pad, rows), shared))
