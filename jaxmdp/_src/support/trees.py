"""Pytrees, such as networks, that hold functions and settings beside their arrays."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jaxtyping import PyTree


def partition(tree: PyTree, is_kept: Callable[[Any], bool]) -> tuple[PyTree, Callable]:
    """`tree` with None for the leaves that are not kept, and a function that puts those back."""
    leaves, structure = jax.tree.flatten(tree)
    kept = jax.tree.map(lambda leaf: leaf if is_kept(leaf) else None, tree)
    return kept, partial(_combine, structure, [None if is_kept(x) else x for x in leaves])


def _combine(structure: Any, others: list, kept: PyTree) -> PyTree:
    given = iter(jax.tree.leaves(kept))
    return structure.unflatten([next(given) if other is None else other for other in others])
