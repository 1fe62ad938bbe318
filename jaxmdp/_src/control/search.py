"""Policy iteration over an infinite horizon. It runs in float64.

Each step evaluates a policy and improves it. With a temperature, that is Newton's method. The
steps come in three phases, and most searches end in the first:

LOOSE   evaluates only in norm, and only as far as is useful while the policy is changing. This
        is enough unless some values are far smaller than others, or γ is 1.
EXACT   evaluates the policy afresh, with every state accurate on its own scale.
REFINE  ranks actions whose values agree to more digits than an evaluation has. It takes the
        advantages as rewards, which keeps the optimal policies and leaves far smaller values.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmdp._src.bellman.operator import Bellman, average
from jaxmdp._src.bellman.stopping import Stopping
from jaxmdp._src.bellman.undiscounted import at_one, without_new_loops
from jaxmdp._src.control import search_tuning as tuning
from jaxmdp._src.linear import System, solve
from jaxmdp._src.linear.accuracy import ENTRY_TOLERANCE, ROUNDING, TOLERANCE
from jaxmdp._src.linear.solvers.bicgstab import scrambled
from jaxmdp._src.support.arrays import max_norm
from jaxmdp._src.support.batch import any_in_batch
from jaxmdp._src.support.types import Count, Flag, PerAction, PerState, Policy, Scalar

LOOSE, EXACT, REFINE, DONE, FAILED = map(np.int32, range(5))

_AIM = TOLERANCE[np.dtype(np.float64)] / 2
"""In float32 too: a coarser search could not tell close actions apart."""
_MARGIN = 1e-8
"""An action changes only if it gains this share of the gross, so that no solver's error does it."""


class Pacing(NamedTuple):
    """How loosely to evaluate."""

    residual: Scalar
    least_residual: Scalar
    goal: Scalar
    forcing: Scalar
    """The share of its residual that an evaluation may leave."""
    turnover: Scalar
    """The share of the policy that the last step changed."""


class Search(NamedTuple):
    values: PerState
    advantages: PerAction
    """They are updated along with `values`, and so keep digits that those cannot hold."""
    policy: Policy
    evaluated: Policy
    """The last policy that was evaluated. At γ = 1 it is sure to end."""
    gross: PerState
    """The value of |r| under that policy. In the first phase, the largest |value|."""
    noise: Scalar
    """How far the first phase's rounding may have moved the advantages."""
    phase: Count
    steps: Count
    pacing: Pacing
    rounds: Count
    """How many refinements have changed no action."""
    has_switched: Flag
    """Whether one has changed an action since the last exact evaluation."""
    looks_ahead: Flag
    is_clear: Flag
    """Whether, at γ = 1, every other action is clearly worse than the policy's."""


def begin(
    bellman: Bellman, values: PerState, policy: Policy, is_loose: Flag, steps: Count
) -> Search:
    """A search that starts, or goes on, from `values` if it `is_loose`, and else from `policy`."""
    advantages = lax.cond(
        any_in_batch(steps > 0), lambda: bellman.advantages(values), lambda: bellman.rewards
    )
    policy = jnp.where(is_loose, bellman.choose(advantages), policy)
    residual, zero, no = max_norm(bellman.best(advantages)), jnp.zeros(()), jnp.bool_(False)
    noise = _rounding_of(bellman, values, max_norm(values))
    if bellman.temperature is not None:
        noise += 40 * ROUNDING * bellman.temperature
    pacing = Pacing(residual, residual, zero, zero + tuning.FORCING, zero + 1)
    phase, gross = jnp.where(is_loose, LOOSE, EXACT), jnp.zeros_like(values)
    arrays = values, advantages, policy, policy, gross
    return Search(*arrays, noise, phase, steps, pacing, jnp.int32(0), no, ~no, no)


def search(bellman: Bellman, stopping: Stopping, start: Search, until: Count) -> Search:
    """Take steps until the search is over, or until step number `until`."""

    def advance(state: Search) -> Search:
        system = without_new_loops(bellman, state.policy, state.evaluated)
        state, change, gross = _evaluate(bellman, stopping.method, state, system)
        before, (state, changed) = state, _improve(bellman, state, system, change, gross)
        is_loose = state.phase == LOOSE
        loose = _after_loose_step(bellman, stopping, state, before, change)
        precise = lax.cond(
            any_in_batch(~is_loose),
            lambda: _after_precise_step(bellman, stopping, state, changed, gross),
            lambda: state,
        )
        state = precise._replace(
            phase=jnp.where(is_loose, loose.phase, precise.phase),
            noise=jnp.where(is_loose, loose.noise, 0),
            gross=jnp.where(is_loose, loose.gross, precise.gross),
            pacing=loose.pacing,
            steps=state.steps + 1,
        )
        # A soft policy has no way to undo a loop, so one that pays for ever is the end.
        is_sound = jnp.isfinite(loose.pacing.residual)
        if bellman.is_soft and bellman.discount.near_one:
            is_sound &= ~(
                system.excluded & (bellman.earned(bellman.rewards, system.policy) != 0)
            ).any()
        return state._replace(phase=jnp.where(is_sound, state.phase, FAILED))

    return lax.while_loop(
        lambda state: (state.phase < DONE) & (state.steps < until), advance, start
    )


def _evaluate(
    bellman: Bellman, method: str, state: Search, system: System
) -> tuple[Search, PerState, PerState]:
    """The state to go on from, the change that evaluating makes to its values, and its gross."""
    policy, is_exact, is_loose = system.policy, state.phase == EXACT, state.phase == LOOSE
    pacing, table = state.pacing, state.advantages
    # An exact step starts from nothing, so that the rounding of a worse policy's values is gone.
    table = lax.cond(
        any_in_batch(is_exact), lambda: jnp.where(is_exact, bellman.rewards, table), lambda: table
    )
    rhs = bellman.earned(table, policy)
    magnitudes = jnp.abs(rhs)
    if bellman.is_soft:
        magnitudes = jnp.where(is_exact, bellman.earned(jnp.abs(table), policy), magnitudes)
    share = jnp.asarray(1e-12)
    if method == "auto":
        settling = pacing.turnover * tuning.settling(bellman.kernel.shape[1])
        share = jnp.maximum(share, jnp.minimum(pacing.forcing, settling))
    slack = jnp.where(is_loose, jnp.maximum(pacing.goal / 2, share * pacing.residual), 0)
    has_both_signs = ~is_loose & (magnitudes != rhs).any() & (magnitudes != -rhs).any()

    def solve_next(turn: Count, found: tuple[PerState, PerState]) -> tuple[PerState, PerState]:
        # One solver serves for both, because each is slow to compile.
        solution = solve(system, jnp.where(turn == 0, rhs, magnitudes), slack=slack)
        return jnp.where(turn == 0, solution, found[0]), jnp.abs(solution)

    solves = 1 + any_in_batch(has_both_signs).astype(jnp.int32)
    if method == "value_iteration":
        solves = jnp.where(is_loose, 0, solves)
    change, gross = lax.fori_loop(jnp.int32(0), solves, solve_next, (rhs, magnitudes))
    return (
        state._replace(values=jnp.where(is_exact, 0, state.values), advantages=table),
        change,
        gross,
    )


def _improve(
    bellman: Bellman, state: Search, system: System, change: PerState, gross: PerState
) -> tuple[Search, Flag]:
    """Apply `change`, improve the policy, and say whether it changed.

    After an exact step, backups go on for as long as they change actions, since each costs far
    less than a solve and carries news of a reward one state further.
    """
    policy, is_exact, is_loose = system.policy, state.phase == EXACT, state.phase == LOOSE
    was_undone = (policy != state.policy).any() & bellman.discount.is_one
    is_same = (policy == state.evaluated).all()
    # Refining a chain that lives over 1e13 steps would only magnify the rounding of its values.
    is_void = (state.phase == REFINE) & is_same & ~state.has_switched
    is_void &= ~(gross <= 1e-3 * state.gross).all()
    is_frozen = is_void | (was_undone & is_same & ~state.looks_ahead)
    most = tuning.lookahead(bellman.kernel)
    looks_ahead = state.looks_ahead & ~was_undone

    def back_up(carry: tuple) -> tuple:
        values, advantages, before, change, backups, _ = carry
        values, advantages = values + change, bellman.advantages(change, advantages)
        scale = jnp.where(is_exact, jnp.maximum(gross, jnp.abs(values)), gross)
        margin = jnp.where(is_loose, 2 * ROUNDING * max_norm(change), _MARGIN * scale)
        margin = jnp.where(is_frozen, jnp.inf, margin)
        after, residual = bellman.improve(advantages, before, margin), bellman.best(advantages)
        changes = after != before
        if bellman.is_soft:
            gains = residual - bellman.earned(advantages, before)
            changes = is_exact & (gains > margin + _softness(bellman, advantages))
        return values, advantages, after, residual, backups + 1, changes.any()

    def goes_on(carry: tuple) -> Flag:
        return (carry[4] == 0) | (carry[5] & is_exact & looks_ahead & (carry[4] < most))

    change = jnp.where(state.phase == REFINE, _evened(change), change)
    carry = state.values, state.advantages, policy, jnp.where(is_void, 0, change), 0, is_void
    carry = back_up(carry) if most == 1 else lax.while_loop(goes_on, back_up, carry)
    values, advantages, improved, _, backups, changed = carry
    rounds = jnp.where(is_void, tuning.MOST_REFINEMENTS, state.rounds)
    has_switched = (state.phase == REFINE) & (state.has_switched | ~is_same) & (not bellman.is_soft)
    state = state._replace(values=values, advantages=advantages, policy=improved, evaluated=policy)
    state = state._replace(looks_ahead=looks_ahead, rounds=rounds, has_switched=has_switched)
    return state, changed | (backups > 1)


def _after_loose_step(
    bellman: Bellman, stopping: Stopping, state: Search, before: Search, change: PerState
) -> Search:
    """Here an error is known only in norm, so it has to be small beside the least value."""
    complement, pacing = bellman.discount.complement, state.pacing
    residual, size = max_norm(bellman.best(state.advantages)), max_norm(state.values)
    noise = state.noise + _rounding_of(bellman, change, size)
    if stopping.tol is None:
        least = jnp.where(bellman.terminal, size, jnp.abs(state.values)).min()
        allowed = complement * jnp.minimum(2 * _AIM * size, ENTRY_TOLERANCE * least)
        goal = complement * _AIM * jnp.where(noise < allowed / 2, least, size)
    else:
        allowed, goal = complement * 0.6 * stopping.tol, complement * stopping.tol / 2
    goal = jnp.maximum(goal, noise / 4)
    ending = jnp.where(residual + noise <= allowed, DONE, EXACT)
    # Loose evaluations can cycle, so each step without progress makes the next more exact.
    forcing = pacing.forcing * jnp.where(residual < pacing.least_residual, 1, tuning.TIGHTENING)
    turnover = (state.policy != before.policy).mean(dtype=float)
    return state._replace(
        phase=jnp.where(residual <= goal, ending, LOOSE),
        noise=noise,
        gross=jnp.full_like(state.gross, size),
        pacing=Pacing(
            residual, jnp.minimum(residual, pacing.least_residual), goal, forcing, turnover
        ),
    )


def _after_precise_step(
    bellman: Bellman, stopping: Stopping, state: Search, changed: Flag, gross: PerState
) -> Search:
    discount, advantages, is_exact = bellman.discount, state.advantages, state.phase == EXACT
    gross = jnp.where(is_exact, gross, state.gross)
    allowed = _AIM * jnp.abs(state.values) if stopping.tol is None else stopping.tol / 2
    allowed = discount.complement * allowed + _softness(bellman, advantages)
    most_rounds, is_clear = jnp.int32(tuning.MOST_REFINEMENTS), state.is_clear
    if bellman.temperature is not None:
        # A residual as large as the entropy of a step means that the values are still growing.
        floor = _AIM * jnp.minimum(ROUNDING * gross, bellman.temperature)
        allowed += jnp.where(discount.is_one, floor, 0)
        most_rounds *= jnp.where(discount.is_one, 1, 5)
    passes = (jnp.abs(bellman.best(advantages)) <= allowed).all()
    if not bellman.is_soft:
        is_clear = at_one(discount, lambda: _is_clear(bellman, state, gross), is_clear)
        is_clear = discount.is_one & jnp.where(is_exact, is_clear, state.is_clear & ~changed)
        passes = jnp.where(discount.is_one, ~is_exact | (is_clear & (stopping.tol is None)), passes)
    is_spent = state.rounds >= most_rounds
    phase = jnp.where(
        passes, DONE, jnp.where(is_spent, FAILED if bellman.is_soft else DONE, REFINE)
    )
    phase = jnp.where(changed, state.phase, jnp.where(~is_exact & state.has_switched, EXACT, phase))
    if not bellman.is_soft:
        is_due, kept = is_exact & (phase == REFINE), (state.values, advantages)

        def set_up() -> tuple[PerState, PerAction]:
            return jax.tree.map(partial(jnp.where, is_due), _to_refine(bellman, state), kept)

        values, advantages = lax.cond(any_in_batch(is_due), set_up, lambda: kept)
        state = state._replace(values=values)
    return state._replace(
        advantages=advantages,
        gross=gross,
        phase=phase,
        rounds=state.rounds + ((state.phase == REFINE) & ~changed),
        is_clear=is_clear,
    )


def _to_refine(bellman: Bellman, state: Search) -> tuple[PerState, PerAction]:
    """A handicap of its own rounding keeps a tied action from seeming better than the policy's."""
    values = _evened(state.values)
    is_other = jnp.arange(bellman.kernel.shape[1])[None] != state.policy[:, None]
    return values, bellman.advantages(values) - jnp.where(is_other, bellman.rounding(values, 0), 0)


def _evened(values: PerState) -> PerState:
    """Without their last bits, equal values are exactly equal, so the faintest advantage shows."""
    return lax.reduce_precision(values, exponent_bits=11, mantissa_bits=45)


def _is_clear(bellman: Bellman, state: Search, gross: PerState) -> Flag:
    """Copies of the policy's own action, told by where they lead, are no rivals to it."""
    marks = bellman.kernel.expect(scrambled(len(gross)))
    is_copy = bellman.terminal[:, None] | (
        (marks == average(state.policy, marks)[:, None])
        & (bellman.rewards == average(state.policy, bellman.rewards)[:, None])
    )
    is_close = state.advantages > -_MARGIN * gross[:, None]
    return ~(bellman.legal & is_close & ~is_copy).any()


def _rounding_of(bellman: Bellman, change: PerState, size: Scalar) -> Scalar:
    """What adding `change` to values of this `size` may add to the error of any advantage."""
    low, high = change.min(), change.max()
    levels = bellman.discount.complement * (jnp.maximum(high, -low) + size)
    return bellman.arithmetic_error * (2 * (high - low) + levels)


def _softness(bellman: Bellman, advantages: PerAction) -> PerState | float:
    """The rounding of a soft residual, in which the best advantage cancels the entropy."""
    return 1e-12 * jnp.abs(bellman.largest(advantages)) if bellman.is_soft else 0.0
