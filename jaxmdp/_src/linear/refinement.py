"""Iterative refinement, until every entry of a solution is certified.

A solver that is accurate only in norm leaves noise in the small entries. So each round sets aside
the residuals that already pass, and solves for the rest, which are some ten digits smaller.

Near γ = 1 no float64 vector has a residual small enough to prove it accurate. The solution is
then held as the sum of two vectors, and its residual is computed free of cancellation.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmdp._src.linear.accuracy import TOLERANCE, allowance, negligible
from jaxmdp._src.linear.cancellation import is_lost
from jaxmdp._src.linear.system import Equation
from jaxmdp._src.support.batch import when
from jaxmdp._src.support.reductions import all_of, any_of, max_norm, min_of
from jaxmdp._src.support.types import Count, Flag, PerState, Scalar

_LONGEST_ASSUMED = 1e10
"""Where 1 / (1 − γ) exceeds this, the chain's lifetime is measured instead."""
_DEEPEST_CUT = 1e-12
"""The smallest share of a residual that one correction is asked to leave."""
_UNDERFLOW = 1e-305
"""What flushing tiny terms to 0 can leave in a residual."""
_MOST_SETBACKS = 5
_MOST_ROUNDS = 200


class Correction(NamedTuple):
    change: PerState
    gave_up: Flag
    memory: Any
    """Whatever the corrector wants to be given at its next call."""


type Corrector = Callable[[PerState, Scalar, Any], Correction]
"""(a residual, the norm to which it should be cut, memory) -> a correction."""


class _Refinement(NamedTuple):
    high: PerState
    low: PerState
    lifetime: Scalar
    """The most error that a residual of 1 can mean, or infinity until that is known."""
    least_level: Scalar
    setbacks: Count
    rounds: Count
    accepted: Flag
    memory: Any


def refine(
    equation: Equation,
    correct: Corrector,
    memory: Any,
    start: PerState,
    *,
    may_cancel: bool,
    lifetime: Scalar | float = jnp.inf,
) -> tuple[PerState, Flag, Any, Scalar]:
    """A solution, whether it is certified, the corrector's last memory, and the chain's lifetime.

    `start` must be 0 wherever the solution is, or it takes many rounds to clear.
    """
    equation, discount = equation.magnified(), equation.discount
    zeros, is_unpaid = jnp.zeros_like(start), all_of(equation.rhs == 0)

    def advance(state: _Refinement) -> _Refinement:
        # A first pass solves for the expected number of steps, if the lifetime is not known.
        is_counting = jnp.isinf(state.lifetime) & discount.near_one
        rhs = jnp.where(is_counting, equation.restrict(zeros + 1), equation.rhs)
        high, low = state.high, state.low
        residual = replace(equation, rhs=rhs).residual(high)
        if discount.near_one:
            residual += equation.step(low) - low
        magnitudes = jnp.abs(high + low)
        scale = when(
            equation.slack == 0, lambda: jnp.abs(rhs) + equation.step(magnitudes), magnitudes
        )
        size = equation.norm(high + low)
        failing, wanted = _failing_part(equation, residual, scale, size, state.lifetime)
        failing = jnp.where(is_counting, residual * (max_norm(residual) > 0.5), failing)
        level = equation.norm(failing)
        wanted = jnp.maximum(jnp.where(is_counting, 0.25, wanted), _DEEPEST_CUT * level)

        def corrected() -> _Refinement:
            change, gave_up, memory = correct(failing, wanted, state.memory)
            moved = low + change
            # The high part stays still once it is right, so that the rounding of its residual does.
            is_small = discount.near_one & (jnp.abs(moved) <= 1e-8 * scale)
            is_setback = ~(level < state.least_level / 2)
            setbacks = jnp.where(is_setback, state.setbacks + 1, 0)
            return state._replace(
                high=jnp.where(is_small, high, high + moved),
                low=jnp.where(is_small, moved, 0),
                least_level=jnp.minimum(level, state.least_level),
                setbacks=jnp.where(gave_up | ~jnp.isfinite(level), _MOST_SETBACKS, setbacks),
                rounds=state.rounds + 1,
                memory=memory,
            )

        def passed() -> _Refinement:
            # If (I − γP) steps ≥ ½ in every state, the true count is at most twice `steps`.
            counted = _first_round(zeros, jnp.maximum(2 * size, 1), state.memory)
            done = state._replace(accepted=jnp.isfinite(size), rounds=jnp.int32(_MOST_ROUNDS))
            return jax.tree.map(lambda a, b: jnp.where(is_counting, a, b), counted, done)

        return lax.cond(level == 0, passed, corrected)

    def unfinished(state: _Refinement) -> Flag:
        return is_due & (state.setbacks < _MOST_SETBACKS) & (state.rounds < _MOST_ROUNDS)

    is_due, longest = ~equation.has_bad_input & ~is_unpaid, 1 / discount.complement
    # Next to γ = 1, backups may have shifted the start by far more than the solution's size.
    start = jnp.where(~discount.is_near_one & all_of(jnp.isfinite(start)), start * equation.unit, 0)
    first = _first_round(start, jnp.where(longest <= _LONGEST_ASSUMED, longest, lifetime), memory)
    last = lax.while_loop(unfinished, advance, first)
    solution, accepted = jnp.where(is_unpaid, 0, last.high + last.low), last.accepted
    if discount.near_one and not may_cancel:
        has_both_signs = any_of(equation.rhs > 0) & any_of(equation.rhs < 0)
        gross = last.lifetime * jnp.abs(equation.rhs)
        accepted &= ~(has_both_signs & is_lost(solution, equation.rhs, gross))
    accepted |= is_unpaid & discount.is_valid
    return solution / equation.unit, accepted, last.memory, last.lifetime


def _first_round(start: PerState, lifetime: Scalar, memory: Any) -> _Refinement:
    zero, unknown = jnp.int32(0), jnp.full((), jnp.inf, float)
    return _Refinement(
        start, jnp.zeros_like(start), lifetime, unknown, zero, zero, jnp.bool_(False), memory
    )


def _failing_part(
    equation: Equation, residual: PerState, scale: PerState, size: Scalar, lifetime: Scalar
) -> tuple[PerState, Scalar]:
    """The entries of `residual` that are too large, and a norm at which they would all pass."""
    size = jnp.maximum(size, equation.norm(equation.rhs) / 2)
    goal = jnp.maximum(TOLERANCE[equation.dtype] * size / lifetime, equation.slack)
    allowed = (allowance(scale, size) + negligible(equation)) / lifetime + _UNDERFLOW
    fails_in_norm = ~(equation.norm(residual) <= goal)
    fails = (jnp.abs(residual) > allowed) & (equation.slack == 0)
    wanted = jnp.where(fails_in_norm, 0.9 * goal, min_of(jnp.where(fails, allowed, jnp.inf)) / 2)
    return jnp.where(fails_in_norm | fails, residual, 0), wanted
