"""The solver of last resort: correct a solution from its residual until it is certified."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import lu_factor, lu_solve

from jaxmdp.linalg.discount import DELICATE
from jaxmdp.linalg.system import Equation, moves_and_leaks
from jaxmdp.support.batch import any_in_batch
from jaxmdp.support.types import Count, Flag, Matrix, PerState, Scalar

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


def refine(equation: Equation, correct: Corrector) -> PerState:
    """The solution, or NaN.

    Near γ = 1 no float64 vector has a residual small enough to prove it accurate. There the proof
    is a small correction, computed from a residual that is free of cancellation.
    """
    lifetime = jnp.minimum(1 / equation.discount.complement, _LONGEST_LIFETIME)
    least_size = equation.norm(equation.rhs) / 2

    def advance(state: _State) -> _State:
        is_first = ~any_in_batch(state.rounds > 0)
        residual = lax.cond(
            is_first, lambda: equation.rhs, lambda: equation.residual(state.solution)
        )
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
    first = _State(zero, infinite, jnp.int32(0), jnp.bool_(False), equation.is_hopeless)
    last = lax.while_loop(unfinished, advance, first)
    return jnp.where(last.accepted, last.solution, jnp.nan)


def solve_directly(equation: Equation) -> PerState:
    """By an LU factorisation of the dense matrix."""
    discount, is_diagonal = equation.discount, jnp.eye(len(equation.rhs), dtype=bool)

    def corrector(matrix: Matrix) -> Corrector:
        # The transpose is already in LAPACK's layout, and its dominant diagonal needs no row swaps.
        factors, trans = lu_factor(matrix.T), int(not equation.transpose)
        return lambda residual, wanted: (lu_solve(factors, residual, trans), jnp.zeros_like(wanted))

    def once() -> PerState:
        """The factorisation is backward stable, which is proof enough until γ is next to 1."""
        moves = discount.gamma * equation.chain.matrix()
        return corrector(jnp.where(is_diagonal, 1 - moves, -moves))(equation.rhs, equation.slack)[0]

    def refined() -> PerState:
        moves, leaks = moves_and_leaks(equation.chain.matrix(), discount, equation.excluded)
        diagonal = leaks + jnp.where(is_diagonal, 0, moves).sum(axis=1)
        exact = replace(equation, slack=jnp.zeros_like(equation.slack))
        return refine(exact, corrector(jnp.where(is_diagonal, diagonal[:, None], -moves)))

    if not discount.near_one:
        return once()
    return lax.cond(any_in_batch(discount.complement < DELICATE), refined, once)
