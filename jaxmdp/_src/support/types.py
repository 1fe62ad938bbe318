"""Array shapes by name. S counts states, A actions, K successors and T time steps."""

import dataclasses
from typing import Any, dataclass_transform

import jax
from jaxtyping import Array, Bool, Float, Int

type Scalar = Float[Array, ""]
type Flag = Bool[Array, ""]
type Count = Int[Array, ""]
type PerState = Float[Array, "S"]
type PerAction = Float[Array, "S A"]
type StateMask = Bool[Array, "S"]
type ActionMask = Bool[Array, "S A"]
type Actions = Int[Array, "S"]
type Policy = PerAction | Actions
type Matrix = Float[Array, "S S"]

type Input = Any
"""Numbers as users hold them: a scalar, nested lists, or a NumPy, pandas or JAX array."""


def static(**options: Any) -> Any:
    """A field of a `pytree` that is compiled in rather than traced."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree[T](cls: type[T]) -> type[T]:
    """Make `cls` an immutable dataclass that JAX can trace."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))
