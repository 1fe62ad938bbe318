"""Carrying float64 arrays unrounded through code that may have only float32."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import PyTree


def to_bits(tree: PyTree) -> PyTree:
    """Each float64 becomes two uint32, along a new last axis."""

    def convert(leaf: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(leaf, jnp.uint32) if leaf.dtype == jnp.float64 else leaf

    return jax.tree.map(convert, tree)


def from_bits(tree: PyTree) -> PyTree:
    def convert(leaf: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(leaf, jnp.float64) if leaf.dtype == jnp.uint32 else leaf

    return jax.tree.map(convert, tree)
