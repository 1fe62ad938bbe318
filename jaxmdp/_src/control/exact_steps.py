"""Howard's policy iteration and its refinement: steps that are accurate in every state."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jaxmdp._src.bellman.operator import Bellman, average
from jaxmdp._src.bellman.stopping import Stopping
from jaxmdp._src.bellman.undiscounted import only_at_one
from jaxmdp._src.control import search_tuning as tuning
from jaxmdp._src.control.search_state import AIM, DONE, EXACT, FAILED, REFINE, Refining, Search
from jaxmdp._src.linear import System
from jaxmdp._src.linear.accuracy import ROUNDING
from jaxmdp._src.linear.solvers.bicgstab import scrambled
from jaxmdp._src.support.batch import when
from jaxmdp._src.support.reductions import all_of, any_of
from jaxmdp._src.support.types import Flag, PerAction, PerState, Policy

_MARGIN = 1e-8
"""An action changes only if it gains this share of the gross, so that no solver's error does it."""
_LARGEST_REFINEMENT = 1e3
"""A larger multiple of the gross means that the chain lives over 1e16 steps, and that refining
would only magnify the rounding of its values."""


def right_hand_sides(bellman: Bellman, state: Search, policy: Policy) -> tuple[PerState, PerState]:
    """What the step is to solve for, and the size of its terms."""
    table = _starting_point(bellman, state)[1]
    rhs = bellman.earned(table, policy)
    if not bellman.is_soft:
        return rhs, jnp.abs(rhs)
    return rhs, jnp.where(
        state.phase == EXACT, bellman.earned(jnp.abs(table), policy), jnp.abs(rhs)
    )


def improve(
    bellman: Bellman,
    stopping: Stopping,
    state: Search,
    system: System,
    change: PerState,
    change_gross: PerState,
) -> Search:
    """Add `change`, the solution for `right_hand_sides`, improve the policy, and pick a phase."""
    policy, memory, is_exact = system.policy, state.refining, state.phase == EXACT
    is_same, was_undone = all_of(policy == state.evaluated), any_of(policy != state.policy)
    has_switched = ~is_exact & (memory.has_switched | ~is_same) & (not bellman.is_soft)
    is_void = ~is_exact & is_same & ~has_switched
    is_void &= ~all_of(change_gross <= _LARGEST_REFINEMENT * state.gross)
    # If only loops were on offer last time, they are all that is on offer now.
    is_frozen = is_void | (was_undone & is_same & memory.has_closed_loop)
    has_closed_loop = memory.has_closed_loop | was_undone

    change = jnp.where(is_exact, change, jnp.where(is_void, 0, _evened(change)))
    margin = jnp.where(is_frozen, jnp.inf, _MARGIN * change_gross)
    start = *_starting_point(bellman, state), policy, change
    values, advantages, improved, changed = _back_up(
        bellman, start, margin, is_exact & ~has_closed_loop
    )
    changed &= is_exact | (not bellman.is_soft)
    gross = jnp.where(is_exact, change_gross, state.gross)
    state = state._replace(
        values=values, advantages=advantages, policy=improved, evaluated=policy, gross=gross
    )

    passes, is_clear, rounds = _passes(bellman, stopping, state), memory.is_clear, memory.rounds
    if bellman.is_soft:
        # Newton's steps refine a soft policy. At γ = 1 they go on for ever if the values grow.
        is_spent = rounds >= tuning.MOST_REFINEMENTS * jnp.where(bellman.discount.is_one, 1, 5)
        is_endless = any_of(system.excluded & (bellman.earned(bellman.rewards, policy) != 0))
        phase = jnp.where(passes, DONE, jnp.where(is_spent, FAILED, REFINE))
        phase = jnp.where(is_endless, FAILED, jnp.where(changed, EXACT, phase))
    else:
        is_clear = only_at_one(bellman.discount, lambda: _is_clear(bellman, state), is_clear)
        is_clear = jnp.where(is_exact, is_clear, memory.is_clear & ~changed)
        # A refinement proves little while its margin is wider than the rounding of the values.
        is_beaten = _is_beaten(bellman, state)
        is_sharp = is_frozen | (all_of(margin <= ROUNDING * gross) & ~is_beaten)
        is_best = jnp.where(is_exact, is_clear & (stopping.tol is None), is_sharp)
        passes = jnp.where(bellman.discount.is_one, is_best, passes)
        is_spent = is_void | (~passes & (rounds >= tuning.MOST_REFINEMENTS))
        phase = jnp.where(passes, DONE, REFINE)
        phase = jnp.where(is_spent, jnp.where(is_beaten, FAILED, DONE), phase)
        rounds = jnp.where(changed, 0, rounds)
        phase = jnp.where(changed, state.phase, jnp.where(has_switched, EXACT, phase))
        is_due, kept = is_exact & (phase == REFINE), (values, advantages)
        choose = partial(jax.tree.map, partial(jnp.where, is_due))
        values, advantages = when(is_due, lambda: choose(_to_refine(bellman, state), kept), kept)
    return state._replace(
        values=values,
        advantages=advantages,
        noise=jnp.zeros(()),
        phase=jnp.where(all_of(jnp.isfinite(values)), phase, FAILED),
        refining=Refining(rounds + (~is_exact & ~changed), has_switched, has_closed_loop, is_clear),
    )


def _starting_point(bellman: Bellman, state: Search) -> tuple[PerState, PerAction]:
    """An exact step starts from 0, so that the rounding of a worse policy's values is gone."""
    is_exact = state.phase == EXACT
    return jnp.where(is_exact, 0, state.values), jnp.where(
        is_exact, bellman.rewards, state.advantages
    )


def _back_up(
    bellman: Bellman, start: tuple, margin: PerState, looks_ahead: Flag
) -> tuple[PerState, PerAction, Policy, Flag]:
    """The new values, advantages and policy, and whether that changed.

    If it `looks_ahead`, backups go on for as long as they change actions. Each costs far less than
    a solve, and carries news of a reward one state further.
    """
    most = tuning.lookahead(bellman.kernel)

    def back_up(carry: tuple) -> tuple:
        values, advantages, before, change, backups, _ = carry
        values, advantages = values + change, bellman.advantages(change, advantages)
        needed = jnp.maximum(margin, _MARGIN * jnp.abs(values) * looks_ahead)
        after, residual = bellman.improve(advantages, before, needed), bellman.best(advantages)
        changes = after != before
        if bellman.is_soft:
            gains = residual - bellman.earned(advantages, before)
            changes = gains > needed + _softness(bellman, advantages)
        return values, advantages, after, residual, backups + 1, any_of(changes)

    def goes_on(carry: tuple) -> Flag:
        return (carry[4] == 0) | (carry[5] & looks_ahead & (carry[4] < most))

    carry = *start, 0, jnp.bool_(False)
    *found, _, backups, changed = (
        back_up(carry) if most == 1 else lax.while_loop(goes_on, back_up, carry)
    )
    return *found, changed | (backups > 1)


def _passes(bellman: Bellman, stopping: Stopping, state: Search) -> Flag:
    """Whether the Bellman residual of each state is small enough to prove its value."""
    allowed = AIM * jnp.abs(state.values) if stopping.tol is None else stopping.tol / 2
    allowed = bellman.discount.complement * allowed + _softness(bellman, state.advantages)
    if bellman.temperature is not None:
        # A residual as large as the entropy of a step means that the values are still growing.
        floor = AIM * jnp.minimum(ROUNDING * state.gross, bellman.temperature)
        allowed += jnp.where(bellman.discount.is_one, floor, 0)
    return all_of(jnp.abs(bellman.best(state.advantages)) <= allowed)


def _is_beaten(bellman: Bellman, state: Search) -> Flag:
    """Whether another action seems to gain on the policy's, by enough to show in a value."""
    own = jnp.maximum(average(state.policy, state.advantages), 0)
    least = _MARGIN * (bellman.discount.complement * state.gross + own)
    return any_of(bellman.largest(state.advantages) > own + least)


def _is_clear(bellman: Bellman, state: Search) -> Flag:
    """Copies of the policy's own action, told by where they lead, are no rivals to it."""
    marks = bellman.kernel.expect(scrambled(len(state.values)))
    is_copy = bellman.terminal[:, None] | (
        (marks == average(state.policy, marks)[:, None])
        & (bellman.rewards == average(state.policy, bellman.rewards)[:, None])
    )
    is_close = state.advantages > -_MARGIN * state.gross[:, None]
    return ~any_of(bellman.legal & is_close & ~is_copy)


def _to_refine(bellman: Bellman, state: Search) -> tuple[PerState, PerAction]:
    """A handicap of its own rounding keeps a tied action from seeming better than the policy's."""
    values = _evened(state.values)
    is_other = jnp.arange(bellman.kernel.shape[1])[None] != state.policy[:, None]
    return values, bellman.advantages(values) - jnp.where(is_other, bellman.rounding(values, 0), 0)


def _evened(values: PerState) -> PerState:
    """Without their last bits, equal values are exactly equal, so the faintest advantage shows."""
    return lax.reduce_precision(values, exponent_bits=11, mantissa_bits=45)


def _softness(bellman: Bellman, advantages: PerAction) -> PerState | float:
    """The rounding of a soft residual, in which the best advantage cancels the entropy."""
    return 1e-12 * jnp.abs(bellman.largest(advantages)) if bellman.is_soft else 0.0
