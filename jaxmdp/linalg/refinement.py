"""The solver of last resort: correct a solution from its residual until it is certified."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import lax

from jaxmdp.linalg.system import Equation
from jaxmdp.support.types import Count, Flag, PerState, Scalar

Corrector: TypeAlias = Callable[[PerState, Scalar], tuple[PerState, Scalar]]
"""(residual, the residual wanted) -> a correction, and the norm of the residual that it leaves."""

_MAX_ROUNDS = 30
_LONGEST_LIFETIME = 1e10
"""At and next to γ = 1, a corrector's leftover residual is taken to be paid for this many steps."""
_FLOOR = 1e-6
"""Corrections that stop shrinking have met rounding. They are accepted up to this relative size."""


class _State(NamedTuple):
    solution: PerState
    error: Scalar
    rounds: Count
    accepted: Flag
    stuck: Flag


def refine(equation: Equation, correct: Corrector, start: PerState | None = None) -> PerState:
    """The solution, or NaN.

    Near γ = 1 no float64 vector has a residual small enough to prove it accurate. There the proof
    is a small correction, computed from a residual that is free of cancellation.
    """
    lifetime = jnp.minimum(1 / equation.discount.complement, _LONGEST_LIFETIME)
    least_size = equation.norm(equation.rhs) / 2

    def advance(state: _State) -> _State:
        residual = equation.residual(state.solution)
        size = jnp.maximum(equation.norm(state.solution), least_size)
        wanted = jnp.maximum(equation.tolerance * size / (4 * lifetime), equation.slack)
        correction, leftover = correct(residual, wanted)
        solution = state.solution + correction
        error, size = equation.norm(correction) + lifetime * leftover, equation.norm(solution)
        stuck = ~(error < state.error / 2) & (state.rounds > 1) | ~jnp.isfinite(size)
        allowed = jnp.where(stuck, _FLOOR, equation.tolerance) * size
        is_enough = (equation.slack > 0) & (leftover <= equation.slack)
        accepted = ((error <= allowed) | is_enough) & jnp.isfinite(size)
        return _State(solution, error, state.rounds + 1, accepted, stuck)

    def unfinished(state: _State) -> Flag:
        return ~state.accepted & ~state.stuck & (state.rounds < _MAX_ROUNDS)

    zero, infinite = jnp.zeros_like(equation.rhs), jnp.full_like(lifetime, jnp.inf)
    first = _State(
        zero if start is None else start,
        infinite,
        jnp.int32(0),
        jnp.bool_(False),
        equation.is_hopeless,
    )
    last = lax.while_loop(unfinished, advance, first)
    return jnp.where(last.accepted, last.solution, jnp.nan)
