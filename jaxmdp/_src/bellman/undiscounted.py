"""γ = 1: where a process ends, and whether the total of what it is paid on the way has a limit.

A total is finite if the process ends, which means that it reaches recurrent states that pay
nothing. It is −inf if it may reach recurrent states whose mean reward is negative. Any other
recurrent states make it rise without bound or leave it no limit, and those are errors.
"""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jaxmdp._src.bellman.dead_ends import can_reach, has_survivor
from jaxmdp._src.bellman.operator import Bellman
from jaxmdp._src.kernels import Kernel
from jaxmdp._src.kernels.graph import can_enter, can_move, fixed_point, reachable, recurrent_states
from jaxmdp._src.linear import Discount, System
from jaxmdp._src.support.batch import when
from jaxmdp._src.support.float64 import in_float64, rarely
from jaxmdp._src.support.reductions import any_of, max_of
from jaxmdp._src.support.types import (
    ActionMask,
    Actions,
    Count,
    Flag,
    PerAction,
    PerState,
    Policy,
    Scalar,
    StateMask,
)

_MOST_BACKUPS = 20_000
"""A loop whose mean reward has not been shown to be negative by then counts as an error."""


def at_one[T](discount: Discount, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` if γ is 1 in any member of a batch. It is compiled only if γ may be 1.

    Asking about the whole batch keeps the answer shared along a sweep of γ.
    """
    return when(discount.is_one, compute, otherwise) if discount.near_one else otherwise


def only_at_one(discount: Discount, compute: Callable[[], PyTree], otherwise: PyTree) -> PyTree:
    """`at_one`, but the members whose γ is below 1 get `otherwise`."""
    if not discount.near_one:
        return otherwise
    found = at_one(discount, compute, otherwise)
    return jax.tree.map(lambda new, old: jnp.where(discount.is_one, new, old), found, otherwise)


def _if_one[T](
    discount: Discount, function: Callable[..., T], *arguments: PyTree, otherwise: T
) -> T:
    """`at_one` for any float. A traced γ is seldom 1, so its search is compiled at need."""
    if discount.is_traced:
        return rarely(discount.is_one, function, *arguments, otherwise=otherwise)
    return at_one(discount, lambda: in_float64(function, *arguments), otherwise)


def system_of(kernel: Kernel, policy: Policy, discount: Discount) -> System:
    """I − γP for `policy`, which at γ = 1 is stopped at its recurrent states."""
    nowhere = jnp.zeros(kernel.shape[0], bool) if discount.near_one else None
    recurrent = _if_one(discount, recurrent_states, kernel, policy, otherwise=nowhere)
    return System(kernel, policy, discount, recurrent)


def upsetting_actions(system: System, rewards: PerAction) -> ActionMask:
    """The actions that would leave a recurrent state or be paid in it, and so make a total jump."""
    assert system.recurrent is not None
    kernel, recurrent = system.kernel, system.recurrent
    none = jnp.zeros(kernel.shape, bool)
    leaves = _if_one(system.discount, can_enter, kernel, ~recurrent, otherwise=none)
    return recurrent[:, None] & (leaves | (rewards != 0))


def visited_for_ever(system: System, rewards: PerState, starts: StateMask) -> StateMask:
    """The recurrent states that `starts` lead to, except those that stay put and pay nothing."""
    none = jnp.zeros_like(starts)
    return _if_one(system.discount, _visited_for_ever, system, rewards, starts, otherwise=none)


def _visited_for_ever(system: System, rewards: PerState, starts: StateMask) -> StateMask:
    chain = system.kernel.weighted(system.policy)
    suspects = system.excluded & (can_move(chain) | (rewards != 0))
    return suspects & reachable(chain, starts & any_of(suspects))


def fate(
    system: System, rewards: PerState, dead_ends: StateMask, terminal: StateMask, epsilon: Scalar
) -> tuple[StateMask, ActionMask, Flag]:
    """The states that are worth −inf, the actions that are, and whether the rest have values."""
    pits = dead_ends | (system.excluded & (rewards != 0))
    doomed = can_reach(system.kernel.weighted(system.policy), pits)
    has_values = has_survivor(doomed, terminal) & ~any_of(not_falling(system, rewards, epsilon))
    return doomed, can_enter(system.kernel, doomed) | dead_ends[:, None], has_values


def not_falling(system: System, rewards: PerState, epsilon: Scalar) -> StateMask:
    """At γ = 1, some states of each class that is paid, unless its mean reward is negative."""
    rising = system.excluded & (rewards > 0)

    def search() -> StateMask:
        # A mean that a rounding of `epsilon` could have made negative is not.
        paid = rewards + 4 * epsilon * jnp.abs(rewards)
        chain = system.kernel.weighted(system.policy)
        mixed = system.excluded & can_reach(chain, rising)
        limit = jnp.where(any_of(mixed & (paid < 0)), _MOST_BACKUPS, 0)
        return _gaining(lambda h: jnp.where(mixed, paid + chain.drift(h), 0), len(paid), 0, limit)

    return when(any_of(rising), search, rising) if system.discount.near_one else rising


def ending_policy(kernel: Kernel, rewards: PerAction, legal: ActionMask) -> Actions:
    return surely_ending(kernel, rewards, legal)[1]


def surely_ending(
    kernel: Kernel, rewards: PerAction, legal: ActionMask
) -> tuple[ActionMask, Actions]:
    """The actions after which the process can still be sure to end, and a policy that is.

    That policy rests for free where it can for ever, and elsewhere heads for such a state. Policy
    iteration from there never falls below the 0 that resting earns.
    """
    free = legal & (rewards == 0)
    rests = fixed_point(lambda kept: kept & ~can_enter(kernel, ~kept.any(axis=1)), free)
    resting = rests.any(axis=1)
    first = jnp.where(resting[:, None], rests, legal).argmax(axis=1).astype(jnp.int32)

    def drop_risky(state: tuple[ActionMask, Actions, Flag]) -> tuple[ActionMask, Actions, Flag]:
        def widen(inner: tuple[StateMask, Actions, Flag]) -> tuple[StateMask, Actions, Flag]:
            can_end, actions, _ = inner
            chances = jnp.where(state[0], kernel.expect(can_end.astype(float)), 0)
            # Taking the likeliest ways in first keeps episodes short, and the solves well posed.
            best = jnp.where(can_end, 0, chances.max(axis=1))
            added = (best > 0) & (best >= max_of(best) / 4)
            likeliest = chances.argmax(axis=1).astype(jnp.int32)
            return can_end | added, jnp.where(added, likeliest, actions), any_of(added)

        can_end, actions, _ = _until_still(widen, resting, first)
        safe = state[0] & can_end[:, None] & ~can_enter(kernel, ~can_end)
        return safe, actions, any_of(safe != state[0])

    return _until_still(drop_risky, legal, first)[:2]


def without_new_loops(bellman: Bellman, policy: Policy, before: Policy) -> System:
    """The system of `policy`, with the changes from `before` undone that would keep it from ending.

    Such a change gains only by rounding, or else the best total is unbounded, which
    `unbounded_state` finds afterwards.
    """
    kernel, discount = bellman.kernel, bellman.discount
    if bellman.is_soft or not discount.near_one:
        return system_of(kernel, policy, discount)

    def undo(state: tuple[Actions, StateMask, Flag]) -> tuple[Actions, StateMask, Flag]:
        recurrent = recurrent_states(kernel, state[0])
        closes = recurrent & (state[0] != before) & discount.is_one
        return jnp.where(closes, before, state[0]), recurrent, any_of(closes)

    start = policy, jnp.zeros_like(bellman.terminal)
    policy, recurrent = at_one(discount, lambda: _until_still(undo, *start)[:2], start)
    return System(kernel, policy, discount, recurrent)


def unbounded_state(
    bellman: Bellman, doomed: StateMask, gains: PerAction, tied: ActionMask, debts: PerState
) -> Count:
    """A state on a loop that keeps the best total from having a limit, or −1.

    Args:
        bellman: its legal actions are those that a loop may use.
        doomed: the states that cannot be sure to end. All their loops must lose.
        gains: rewards, or advantages, which have the same mean on any loop. Rounding has been
            added in the doomed states, and taken off elsewhere.
        tied: the optimal actions. Going round a loop of them for ever puts off what ending would
            bring, so it is better than ending if the mean of the `debts` on it is positive.
        debts: minus the optimal values.
    """
    legal, rewards, kernel = bellman.legal, bellman.rewards, bellman.kernel
    pays, none = rewards > 0, jnp.zeros_like(legal)
    # Each row holds the actions of a loop, those that it must take, what they gain, and the share
    # of the largest gain that counts as none. The graph alone settles the last row.
    loops = [
        (legal, pays, gains, jnp.where(doomed, 0, 1e-6), _MOST_BACKUPS),
        (tied, pays, debts[:, None] + none, 1e-9 + 0 * debts, _MOST_BACKUPS),
        (legal & (rewards >= 0), pays, 1.0 * pays, 0 * debts, 0),
    ]
    if bellman.is_soft:
        loops = [(legal & doomed[:, None], legal, gains, 0 * debts, _MOST_BACKUPS)]

    def search(found: StateMask, loop: tuple[Array, ...]) -> tuple[StateMask, None]:
        allowed, wanted, paid, share, limit = loop
        usable = _lasting_actions(kernel, allowed, wanted & ~any_of(found))
        inside = replace(bellman, rewards=paid, legal=usable)

        def excess(bias: PerState) -> PerState:
            return jnp.where(usable.any(axis=1), inside.best(inside.advantages(bias)), 0)

        floor = share * jnp.where(usable, paid, 0).max(initial=0)
        return found | _gaining(excess, len(found), floor, limit), None

    stacked = tuple(jnp.stack(column) for column in zip(*loops[::-1], strict=True))
    found = lax.scan(search, jnp.zeros_like(doomed), stacked)[0]
    return jnp.where(any_of(found), found.argmax(), -1).astype(jnp.int32)


def _lasting_actions(kernel: Kernel, allowed: ActionMask, wanted: ActionMask) -> ActionMask:
    """The `allowed` actions after which a `wanted` one can be taken again and again for ever."""

    def narrow(usable: ActionMask) -> ActionMask:
        def widen(able: StateMask) -> StateMask:
            return able | (usable & can_enter(kernel, able)).any(axis=1)

        able = fixed_point(widen, (usable & wanted).any(axis=1))
        return usable & ~can_enter(kernel, ~able)

    return fixed_point(narrow, allowed)


def _gaining(
    excess: Callable[[PerState], PerState], size: int, floor: PerState | float, limit: Count
) -> StateMask:
    """The states whose mean reward may exceed `floor`, by relative value iteration.

    For any h, the largest `excess` Th − h bounds the best mean reward (Odoni, 1969). Half steps
    keep periodic chains from oscillating.
    """

    def advance(state: tuple[PerState, PerState, Count, Flag]) -> tuple:
        bias, before, steps, _ = state
        gains = excess(bias)
        is_moving = any_of(jnp.abs(gains - before) > 1e-10 * (jnp.abs(gains) + max_of(gains)))
        return (
            bias + gains / 2,
            gains,
            steps + 1,
            is_moving & any_of(gains > floor) & (steps < limit),
        )

    start = jnp.zeros(size), jnp.zeros(size), jnp.int32(0), jnp.bool_(True)
    return lax.while_loop(lambda state: state[3], advance, start)[1] > floor


def _until_still(step: Callable[[tuple], tuple], *start: Array) -> tuple:
    """Repeat `step` until the last part of its result, whether it changed anything, is false."""
    return lax.while_loop(lambda state: state[-1], step, (*start, jnp.bool_(True)))
