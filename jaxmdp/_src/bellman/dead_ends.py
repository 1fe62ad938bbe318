"""Dead ends: states worth −inf, and the states and actions that risk reaching one."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxmdp._src.kernels import Chain, Kernel
from jaxmdp._src.kernels.graph import can_enter, fixed_point
from jaxmdp._src.support.batch import when
from jaxmdp._src.support.reductions import any_of
from jaxmdp._src.support.types import ActionMask, Count, Flag, StateMask

NEVER = 2**31 - 1


def can_reach(chain: Chain, targets: StateMask) -> StateMask:
    """The states from which the chain may visit `targets`, these included."""
    chain = lax.stop_gradient(chain)
    return fixed_point(lambda able: able | (chain.expect(able.astype(float)) > 0), targets)


def if_any[T](states: StateMask | None, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()`, unless no member of a batch has any such `states`. None says so in advance."""
    if states is None:
        return otherwise
    return when(any_of(states), compute, otherwise)


def steps_to_ruin(kernel: Kernel, legal: ActionMask, dead_ends: StateMask) -> Int[Array, "S A"]:
    """For each action, the least horizon at which it is worth −inf, or `NEVER`. If masked, 0."""
    kernel = lax.stop_gradient(kernel)

    def look_further(state: tuple[Array, Count, Flag]) -> tuple[Array, Count, Flag]:
        steps, horizon, _ = state
        is_new = (steps == NEVER) & can_enter(kernel, (steps <= horizon).all(axis=1))
        return jnp.where(is_new, horizon + 1, steps), horizon + 1, any_of(is_new)

    steps = jnp.where(legal, jnp.where(dead_ends[:, None], 1, NEVER), 0).astype(jnp.int32)
    start = steps, jnp.int32(1), any_of(dead_ends)
    return lax.while_loop(lambda state: state[2], look_further, start)[0]


def avoiding_dead_ends(
    kernel: Kernel, legal: ActionMask, dead_ends: StateMask
) -> tuple[StateMask, ActionMask]:
    """The doomed states, where every policy risks a dead end, and the actions that risk none."""
    safe = steps_to_ruin(kernel, legal, dead_ends) == NEVER
    return ~safe.any(axis=1), safe


def has_survivor(doomed: StateMask, terminal: StateMask) -> Flag:
    """It is an error if no state but the terminal ones has a finite value."""
    return ~any_of(doomed) | any_of(~doomed & ~terminal)


def minus_infinity(where: Array | None, values: Array) -> Array:
    """`values`, with −inf in some entries, unless they are NaN."""
    if where is None:
        return values
    return jnp.where(where, lax.stop_gradient(values) - jnp.inf, values)
