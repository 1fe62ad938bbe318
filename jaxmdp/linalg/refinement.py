"""The solver of last resort: correct a solution from its residual until it is certified."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import lu_factor, lu_solve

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
    residual: PerState
    error: Scalar
    rounds: Count
    accepted: Flag
    stuck: Flag


def refine(equation: Equation, start: PerState | None, correct: Corrector) -> PerState:
    """The solution, or NaN.

    Near γ = 1 no float64 vector has a residual small enough to prove it accurate. There the proof
    is a small correction, computed from a residual that is free of cancellation.
    """
    lifetime = jnp.minimum(1 / equation.discount.complement, _LONGEST_LIFETIME)

    def advance(state: _State) -> _State:
        size = jnp.maximum(equation.norm(state.solution), equation.norm(equation.rhs) / 2)
        wanted = jnp.maximum(equation.tolerance * size / (8 * lifetime), equation.slack)
        correction, leftover = correct(state.residual, wanted)
        solution = state.solution + correction
        residual, size = equation.residual(solution), equation.norm(solution)
        error = equation.norm(correction) + lifetime * leftover
        stuck = ~(error < state.error / 2) & (state.rounds > 1) | ~jnp.isfinite(size)
        allowed = jnp.where(stuck, _FLOOR, equation.tolerance) * size
        accepted = equation.certifies(equation.norm(residual), size) | (error < allowed)
        return _State(solution, residual, error, state.rounds + 1, accepted, stuck)

    def unfinished(state: _State) -> Flag:
        return ~state.accepted & ~state.stuck & (state.rounds < _MAX_ROUNDS)

    if start is None:
        start, residual = jnp.zeros_like(equation.rhs), equation.rhs
    else:
        residual = equation.residual(start)
    infinite, no = jnp.full_like(lifetime, jnp.inf), jnp.bool_(False)
    first = _State(start, residual, infinite, jnp.int32(0), no, equation.is_hopeless)
    last = lax.while_loop(unfinished, advance, first)
    return jnp.where(last.accepted, last.solution, jnp.nan)


def solve_directly(equation: Equation) -> PerState:
    """By an LU factorisation of the dense matrix."""
    moves, leaks = equation.moves_and_leaks()
    is_diagonal = jnp.eye(len(leaks), dtype=bool)
    if equation.discount.near_one:
        diagonal = leaks + jnp.where(is_diagonal, 0, moves).sum(axis=1)
        matrix = jnp.where(is_diagonal, diagonal[:, None], -moves)
    else:
        matrix = jnp.where(is_diagonal, 1 - moves, -moves)
    # The transpose is already in LAPACK's layout, and its dominant diagonal needs no row swaps.
    factors = lu_factor(matrix.T)

    def correct(residual: PerState, wanted: Scalar) -> tuple[PerState, Scalar]:
        correction = lu_solve(factors, residual, trans=int(not equation.transpose))
        return correction, jnp.zeros_like(wanted)

    solution = correct(equation.rhs, equation.slack)[0]
    if not equation.discount.near_one:
        return solution
    # The factorisation is backward stable, which is proof enough until γ is very close to 1.
    return lax.cond(
        equation.is_delicate, lambda: refine(equation, solution, correct), lambda: solution
    )
