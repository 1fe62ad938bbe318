"""Keeping XLA from computing an array again inside each of its readers."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxmdp.support.derivatives import with_derivative

T = TypeVar("T")


@jax.jit
def stored(arrays: T) -> T:
    """`arrays`, written to memory once. Three fused sparse steps would gather 39 times, not 9."""
    constant = lax.stop_gradient(arrays)
    held = lax.platform_dependent(constant, cpu=_idle_loop, default=lax.optimization_barrier)
    return with_derivative(held, arrays)


def _idle_loop(arrays: T) -> T:
    """jaxlib 0.10 fuses across a barrier, but not across a loop, even one that never runs."""

    def clear(state: tuple[Any, T]) -> tuple[Any, T]:
        return state[0], jax.tree.map(jnp.zeros_like, state[1])

    never = lax.optimization_barrier(jnp.bool_(False))
    return lax.while_loop(lambda state: state[0], clear, (never, arrays))[1]
