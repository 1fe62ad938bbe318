"""Transitions whose rows are spread over the devices of a mesh.

Each device holds and visits only its block of states. Vectors stay whole on every device, so a
product costs one all-gather, and a transposed one an all-reduce.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree, Shaped

from jaxmdp._src.kernels.enumerated import Enumerated
from jaxmdp._src.kernels.kernel import Kernel, Reduction, Term
from jaxmdp._src.kernels.storage import Storage
from jaxmdp._src.support.devices import automatic
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.types import Actions, PerAction, PerState, pytree, static

_WHOLE = PartitionSpec()


@pytree
class Split(Enumerated):
    blocks: Kernel
    """Its arrays have a leading axis over the devices."""
    num_states: int = static()
    mesh: Mesh = static()

    @classmethod
    def of(cls, kernel: Storage, mesh: Mesh) -> "Split":
        mesh = automatic(mesh)
        blocks = jax.device_put(
            _blocks(kernel, mesh.size), NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        )
        return cls(blocks, kernel.shape[0], mesh)

    @property
    def shape(self) -> tuple[int, int]:
        return self.num_states, self.blocks.shape[1]

    @property
    def width(self) -> int:
        return self.blocks.width

    def fold(
        self, term: Term, there: Shaped[Array, "S"], here: Shaped[Array, "S #A"], how: Reduction
    ) -> Shaped[Array, "S A"]:
        def fold(block: Kernel, here: Array, there: Array) -> Array:
            return lax.all_gather(
                block.fold(term, there, here, how), self.mesh.axis_names, tiled=True
            )

        return self._on_blocks(fold, here, there, _WHOLE)[: self.num_states]

    def spread(self, term: Term, here: PerAction, onto: PerState) -> PerState:
        def spread(block: Kernel, here: Array, zeros: Array) -> Array:
            return lax.psum(block.spread(term, here, zeros), self.mesh.axis_names)

        return onto + self._on_blocks(spread, here, jnp.zeros_like(onto), _WHOLE)

    def select(self, actions: Actions) -> "Split":
        def select(block: Kernel, actions: Actions, _: None) -> Kernel:
            return jax.tree.map(lambda leaf: leaf[None], block.select(actions))

        return Split(
            self._on_blocks(select, actions, None, self._by_device), self.num_states, self.mesh
        )

    @property
    def _by_device(self) -> PartitionSpec:
        return PartitionSpec(self.mesh.axis_names)

    def _on_blocks(
        self, function: Callable, rows: Array, whole: PyTree, out: PartitionSpec
    ) -> PyTree:
        def on_device(blocks: Kernel, rows: Array, whole: PyTree) -> PyTree:
            return function(jax.tree.map(lambda leaf: leaf[0], blocks), rows, whole)

        # The rows past the last state carry no mass, and their results are dropped.
        rows = jnp.pad(rows, [(0, -self.num_states % self.mesh.size)] + [(0, 0)] * (rows.ndim - 1))
        specs = self._by_device, self._by_device, _WHOLE
        run = jax.shard_map(
            on_device, mesh=self.mesh, in_specs=specs, out_specs=out, check_vma=False
        )
        return run(self.blocks, rows, whole)


@entry_point(static_argnames="count")
def _blocks(kernel: Storage, count: int) -> Kernel:
    num_states = kernel.shape[0]
    states = jnp.arange(num_states + -num_states % count, dtype=jnp.int32).reshape(count, -1)
    return jax.vmap(kernel.block)(jnp.minimum(states, num_states - 1))
