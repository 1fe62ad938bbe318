"""Keeping XLA from computing an array again inside each of its readers."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

T = TypeVar("T")


def stored(arrays: T) -> T:
    """`arrays`, written to memory once. Three fused sparse steps would gather 39 times, not 9."""
    return jax.tree.map(_stored_p.bind, arrays)


def _idle_loop(array: Array) -> Array:
    """jaxlib 0.10 fuses across a barrier, but not across a loop, even one that never runs."""
    never = lax.optimization_barrier(jnp.bool_(False))
    return lax.while_loop(
        lambda state: state[0], lambda state: (state[0], jnp.zeros_like(state[1])), (never, array)
    )[1]


_stored_p = Primitive("stored")
_stored_p.def_impl(lambda array: array)
_stored_p.def_abstract_eval(lambda array: array)
ad.deflinear2(_stored_p, lambda cotangent, _: [cotangent])
batching.defvectorized(_stored_p)
mlir.register_lowering(_stored_p, mlir.lower_fun(lax.optimization_barrier, multiple_results=False))
if jax.__version_info__ < (0, 12):
    mlir.register_lowering(
        _stored_p, mlir.lower_fun(_idle_loop, multiple_results=False), platform="cpu"
    )
