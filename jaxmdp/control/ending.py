"""A first policy for γ = 1 that ends wherever any policy can."""

import jax.numpy as jnp
from jax import lax

from jaxmdp.support.types import ActionMask, Actions, Flag, PerAction, StateMask
from jaxmdp.transitions import Kernel
from jaxmdp.transitions.graph import can_enter, fixed_point


def ending_policy(kernel: Kernel, rewards: PerAction, legal: ActionMask) -> Actions:
    """Rest for free where that can go on for ever, and elsewhere head for such a state.

    Policy iteration from here changes an action only for a strict gain, so it never enters a loop
    that merely ties, and never falls below the 0 that resting earns.
    """

    def resting_actions(resting: StateMask) -> ActionMask:
        return legal & (rewards == 0) & ~can_enter(kernel, ~resting)

    everywhere = jnp.ones(kernel.shape[0], bool)
    resting = fixed_point(
        lambda resting: resting & resting_actions(resting).any(axis=1), everywhere
    )
    first = jnp.where(resting[:, None], resting_actions(resting), legal).argmax(axis=1)

    def widen(state: tuple[StateMask, Actions, Flag]) -> tuple[StateMask, Actions, Flag]:
        can_end, actions, _ = state
        chances = jnp.where(legal, kernel.expect(can_end.astype(float)), 0)
        # Taking the likeliest ways in first keeps episodes short, and so the solves well posed.
        best = jnp.where(can_end, 0, chances.max(axis=1))
        added = (best > 0) & (best >= best.max() / 4)
        return can_end | added, jnp.where(added, chances.argmax(axis=1), actions), added.any()

    return lax.while_loop(lambda state: state[2], widen, (resting, first, jnp.bool_(True)))[
        1
    ].astype(jnp.int32)
