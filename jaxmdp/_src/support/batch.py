"""A whole `vmap` batch as one value, for algorithms that share work between its members."""

import math
from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PyTree

from jaxmdp._src.support.reductions import any_of
from jaxmdp._src.support.types import Count, Flag, pytree, static


@pytree
class Batch:
    """Every leaf of `tree` has one leading axis for each `vmap`, of size 1 where it is shared."""

    tree: PyTree
    sizes: tuple[int, ...] = static()

    @classmethod
    def of(cls, tree: PyTree, depth: int) -> "Batch":
        shapes = (leaf.shape[:depth] for leaf in jax.tree.leaves(tree))
        return cls(tree, jnp.broadcast_shapes(*shapes))

    def __len__(self) -> int:
        return math.prod(self.sizes)

    def __getitem__(self, member: Count | int) -> PyTree:
        return self._fix(range(len(self.sizes)), member).tree

    def axes_of(self, part: PyTree) -> set[int]:
        """The batch axes along which `part` of the tree varies."""
        leaves = jax.tree.leaves(part)
        return {i for i in range(len(self.sizes)) if any(leaf.shape[i] > 1 for leaf in leaves)}

    def count(self, axes: Collection[int]) -> int:
        return math.prod(self.sizes[axis] for axis in axes)

    def types_of(self, member: PyTree) -> PyTree:
        """The shapes and dtypes of a result, given those of one member's."""
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(self.sizes + x.shape, x.dtype), member)

    def vmap(self, function: Callable[[PyTree], PyTree]) -> PyTree:
        """`function` of every member at once, under nested `jax.vmap` as the caller had it."""
        if not self.sizes:
            return function(self.tree)
        leaves, structure = jax.tree.flatten(self.tree)
        axes = [None if leaf.shape[0] == 1 else 0 for leaf in leaves]
        leaves = [leaf[0] if leaf.shape[0] == 1 else leaf for leaf in leaves]
        return jax.vmap(
            lambda leaves: Batch(jax.tree.unflatten(structure, leaves), self.sizes[1:]).vmap(
                function
            ),
            in_axes=(axes,),
            axis_size=self.sizes[0],
        )(leaves)

    def map_groups(self, function: Callable[["Batch"], PyTree], within: Collection[int]) -> PyTree:
        """Call `function` on one sub-batch over the axes `within` at a time.

        It returns one row for each member of its group, and the rows go back in their places.
        """
        inner = sorted(within)
        outer = [axis for axis in range(len(self.sizes)) if axis not in within]
        order = outer + inner
        results = map_range(lambda group: function(self._fix(outer, group)), self.count(outer), 1)

        def restore(leaf: Array) -> Array:
            leaf = leaf.reshape(*(self.sizes[axis] for axis in order), *leaf.shape[2:])
            return jnp.moveaxis(leaf, range(len(order)), order)

        return jax.tree.map(restore, results)

    def _fix(self, axes: Collection[int], position: Count | int) -> "Batch":
        """The sub-batch at the flat `position` among `axes`."""
        index: dict[int, Count | int] = {}
        for axis in sorted(axes, reverse=True):
            position, index[axis] = divmod(position, self.sizes[axis])

        def pick(leaf: Array) -> Array:
            leaf_index = tuple(
                slice(None) if axis not in index else index[axis] if leaf.shape[axis] > 1 else 0
                for axis in range(len(self.sizes))
            )
            return leaf.at[leaf_index].get(mode="promise_in_bounds", wrap_negative_indices=False)

        sizes = tuple(size for axis, size in enumerate(self.sizes) if axis not in index)
        return Batch(jax.tree.map(pick, self.tree) if index else self.tree, sizes)


def even_parts(count: int, most: int) -> tuple[int, int]:
    """The number and the size of the fewest equal parts, none over `most`, that cover `count`."""
    parts = max(1, -(-count // max(most, 1)))
    return parts, -(-count // parts)


def map_chunks(function: Callable[[Array], PyTree], count: int, chunk: int) -> PyTree:
    """Join `function(indices)` over equal chunks of `range(count)`, none longer than `chunk`."""
    chunks, size = even_parts(count, chunk)
    if chunks == 1:
        return function(jnp.arange(count, dtype=jnp.int32))
    offsets = jnp.arange(size, dtype=jnp.int32)
    # The last chunk repeats a member rather than compile again for a shorter one.
    results = lax.map(
        lambda start: function(jnp.minimum(start + offsets, count - 1)),
        size * jnp.arange(chunks, dtype=jnp.int32),
    )
    return jax.tree.map(lambda leaf: leaf.reshape(chunks * size, *leaf.shape[2:])[:count], results)


def map_range(function: Callable[[Count], PyTree], count: int, chunk: int) -> PyTree:
    """Stack `function(i)` over `range(count)`, with `chunk` calls under each `jax.vmap`."""
    if count == 1:
        return jax.tree.map(lambda leaf: leaf[None], function(jnp.int32(0)))
    if chunk <= 1:
        return lax.map(function, jnp.arange(count, dtype=jnp.int32))
    return map_chunks(jax.vmap(function), count, chunk)


@jax.custom_batching.custom_vmap
def any_in_batch(flag: Flag) -> Flag:
    """Whether `flag` holds for any batch member. `lax.cond` on this stays a branch under `vmap`."""
    return flag


def when[T](flag: Flag, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()`, for the whole batch, if `flag` holds for any member. Else it is not run."""
    return lax.cond(any_in_batch(flag), compute, lambda: otherwise)


@any_in_batch.def_vmap
def _reduce_over_batch(
    size: int, batched: list[bool], flags: Bool[Array, "B"]
) -> tuple[Flag, bool]:
    return any_in_batch(any_of(flags)), False
