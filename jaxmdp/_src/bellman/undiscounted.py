"""Ending at γ = 1: a first policy that ends wherever any can, and the loops that beat ending."""

import jax.numpy as jnp
from jax import lax

from jaxmdp._src.kernels import Kernel
from jaxmdp._src.kernels.graph import can_enter, fixed_point, recurrent_states, repeatable
from jaxmdp._src.linear import Discount, System
from jaxmdp._src.support.batch import any_in_batch
from jaxmdp._src.support.float64 import in_float64
from jaxmdp._src.support.types import ActionMask, Actions, Flag, PerAction, Policy, StateMask


def system_of(kernel: Kernel, policy: Policy, discount: Discount) -> System:
    """I − γP for `policy`, which at γ = 1 is stopped at its recurrent states."""
    if not discount.near_one:
        return System(kernel, policy, discount)
    # Asking about the whole batch keeps the answer shared along a sweep of γ.
    recurrent = lax.cond(
        any_in_batch(discount.is_one),
        lambda: in_float64(_recurrent_states, kernel, policy),
        lambda: jnp.zeros(kernel.shape[0], bool),
    )
    return System(kernel, policy, discount, recurrent)


def _recurrent_states(kernel: Kernel, policy: Policy) -> StateMask:
    return recurrent_states(kernel.under(policy))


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


def profitable_loops(
    kernel: Kernel, rewards: PerAction, legal: ActionMask, tied: ActionMask, in_debt: StateMask
) -> StateMask:
    """States on a loop that may beat ending, though its actions seem only to tie.

    It may pay too little to show beside large values. Or its rewards cancel, and going round for
    ever puts off the loss that awaits a state `in_debt`.
    """
    pays = legal & (rewards > 0)
    allowed = jnp.stack([legal & (rewards >= 0), tied])
    wanted = jnp.stack([pays, tied & in_debt[:, None] & (tied & pays).any()])
    return lax.map(lambda masks: repeatable(kernel, *masks), (allowed, wanted)).any(axis=0)
