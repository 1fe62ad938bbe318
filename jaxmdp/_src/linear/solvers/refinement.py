"""The solver of last resort: correct a solution from its residual until it is certified."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxmdp._src.linear.system import Equation
from jaxmdp._src.support.types import Count, Flag, PerState, Scalar

type Corrector = Callable[[PerState, Scalar], tuple[PerState, Scalar]]
"""(residual, the residual wanted) -> a correction, and the norm of the residual that it leaves."""

_MAX_ROUNDS = 30
_LONGEST_ASSUMED = 1e10
"""Where 1 / (1 − γ) exceeds this, the chain's lifetime is measured instead."""
FLOOR = 1e-6
"""Corrections that stop shrinking have met rounding. They are accepted up to this relative size."""


class _State(NamedTuple):
    solution: PerState
    lifetime: Scalar
    """The most error that a residual of 1 can mean, or infinity until that is known."""
    error: Scalar
    rounds: Count
    accepted: Flag
    stuck: Flag


def refine(equation: Equation, correct: Corrector, start: PerState | None = None) -> PerState:
    """The solution, or NaN.

    Near γ = 1 no float64 vector has a residual small enough to prove it accurate. There the proof
    is a small correction, computed from a residual that is free of cancellation. That holds only
    if the corrector can see to the end of the chain's life, so it first has to count the steps.
    """
    least_size = equation.norm(equation.rhs) / 2
    counting = replace(equation, rhs=equation.restrict(jnp.ones_like(equation.rhs)))

    def improve(state: _State, correction: PerState, leftover: Scalar) -> _State:
        solution = state.solution + correction
        error, size = equation.norm(correction) + state.lifetime * leftover, equation.norm(solution)
        stuck = ~(error < state.error / 2) & (state.rounds > 1) | ~jnp.isfinite(size)
        allowed = jnp.where(stuck, FLOOR, equation.tolerance) * size
        is_enough = (equation.slack > 0) & (leftover <= equation.slack)
        accepted = ((error <= allowed) | is_enough) & jnp.isfinite(size)
        return _State(solution, state.lifetime, error, state.rounds + 1, accepted, stuck)

    def measure(state: _State, steps: PerState) -> _State:
        """If (I − γP) steps ≥ ½ in every state, the true count is at most twice `steps`."""
        is_seen = (jnp.abs(counting.residual(steps)) <= 0.5).all()
        return state._replace(lifetime=jnp.maximum(2 * equation.norm(steps), 1), stuck=~is_seen)

    def advance(state: _State) -> _State:
        # One call of the corrector serves both purposes, because it is slow to compile.
        is_counting = jnp.isinf(state.lifetime) & equation.discount.near_one
        size = jnp.maximum(equation.norm(state.solution), least_size)
        wanted = jnp.maximum(equation.tolerance * size / (4 * state.lifetime), equation.slack)
        correction, leftover = correct(
            jnp.where(is_counting, counting.rhs, equation.residual(state.solution)),
            jnp.where(is_counting, 0.25, wanted),
        )
        improved = improve(state, correction, leftover)
        if not equation.discount.near_one:
            return improved
        return lax.cond(is_counting, lambda: measure(state, correction), lambda: improved)

    def unfinished(state: _State) -> Flag:
        return ~state.accepted & ~state.stuck & (state.rounds < _MAX_ROUNDS)

    lifetime = 1 / equation.discount.complement
    first = _State(
        jnp.zeros_like(equation.rhs) if start is None else start,
        jnp.where(lifetime <= _LONGEST_ASSUMED, lifetime, jnp.inf),
        jnp.full_like(lifetime, jnp.inf),
        jnp.int32(0),
        jnp.bool_(False),
        equation.is_hopeless | (least_size == 0),
    )
    last = lax.while_loop(unfinished, advance, first)
    # Nothing is paid, so however long the chain lives, the solution is 0.
    is_unpaid = (least_size == 0) & ~equation.is_hopeless
    return jnp.where(last.accepted, last.solution, jnp.where(is_unpaid, 0, jnp.nan))
