"""Helpers for writing derivative rules."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad
from jaxtyping import Array, Bool, Float, PyTree

from jaxmdp._src.support.arrays import is_float, is_traced


def constant(array: Any) -> Any:
    """`array` without a derivative: renormalising must touch values only."""
    return jax.lax.stop_gradient(array) if is_traced(array) else array


def with_derivative[T](value: T, formula: T) -> T:
    """`value`, with the derivatives of `formula`, which is another way to compute it.

    Under `jit`, `formula` is dead code unless a derivative is taken.
    """
    return jax.tree.map(lambda a, b: _graft(a, b) if is_float(a) else a, value, formula)


def undifferentiable_at(jumps: Bool[Array, "*N"], inputs: Float[Array, "*N"]) -> Float[Array, "*N"]:
    """`inputs`, with a NaN derivative in each entry whose least change makes a result jump."""
    return with_derivative(inputs, inputs * jnp.where(jumps, jnp.nan, 1).astype(inputs.dtype))


@jax.custom_jvp
def _graft(value: Array, formula: Array) -> Array:
    return value


@_graft.defjvp
def _graft_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return _graft(*primals), tangents[1]


def recomputed[T](function: Callable[..., T]) -> Callable[..., T]:
    """`function`, run again in reverse mode, so a loop stores no copy of P for each step."""
    return jax.checkpoint(function, prevent_cse=False)


def is_zero(tangent: Any) -> bool:
    return isinstance(tangent, ad.Zero | SymbolicZero)


def sparse_jvp(
    function: Callable[[list[Array]], PyTree], primals: Sequence[Array], tangents: Sequence[Any]
) -> PyTree:
    """The tangent of `function(primals)`, without building arrays for symbolic zero tangents."""
    return value_and_sparse_jvp(function, primals, tangents)[1]


def value_and_sparse_jvp(
    function: Callable[[list[Array]], PyTree], primals: Sequence[Array], tangents: Sequence[Any]
) -> tuple[PyTree, PyTree]:
    moving = [
        i for i, tangent in enumerate(tangents) if not is_zero(tangent) and is_float(primals[i])
    ]

    def of_moving(*values: Array) -> PyTree:
        moved = dict(zip(moving, values, strict=True))
        return function([moved.get(i, primal) for i, primal in enumerate(primals)])

    return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])
