"""Array shapes by name. S counts states, A actions, K successors and T time steps."""

import dataclasses
from typing import Any, TypeAlias, TypeVar, dataclass_transform

import jax
from jaxtyping import Array, Bool, Float, Int

T = TypeVar("T")

Scalar: TypeAlias = Float[Array, ""]
Flag: TypeAlias = Bool[Array, ""]
Count: TypeAlias = Int[Array, ""]
PerState: TypeAlias = Float[Array, "S"]
PerAction: TypeAlias = Float[Array, "S A"]
StateMask: TypeAlias = Bool[Array, "S"]
ActionMask: TypeAlias = Bool[Array, "S A"]
Actions: TypeAlias = Int[Array, "S"]
Policy: TypeAlias = PerAction | Actions
Matrix: TypeAlias = Float[Array, "S S"]

Input: TypeAlias = Any
"""Numbers as users hold them: a scalar, nested lists, or a NumPy, pandas or JAX array."""


def static(**options: Any) -> Any:
    """A field of a `pytree` that is compiled in rather than traced."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    """Make `cls` an immutable dataclass that JAX can trace."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))
