"""Solving by an LU factorisation of the dense matrix."""

from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

from jaxmdp.linalg.discount import DELICATE
from jaxmdp.linalg.refinement import refine
from jaxmdp.linalg.system import Equation, moves_and_leaks
from jaxmdp.support.arrays import take
from jaxmdp.support.batch import any_in_batch
from jaxmdp.support.types import Flag, Matrix, PerState, Scalar

_WORTH_SINGLE_PRECISION = 384
"""From this many states, a float32 factorisation saves more than its corrections cost."""
_SINGLE_PRECISION_REACH = 2e-5
"""The least 1 − γ at which those corrections converge quickly."""


def solve_directly(equation: Equation, *, is_shared: bool = False) -> PerState:
    """If the matrix `is_shared` by many right-hand sides, the factorisation is the lesser cost."""
    if is_shared or len(equation.rhs) < _WORTH_SINGLE_PRECISION:
        return _in_double_precision(equation)
    solution, certified = lax.cond(
        any_in_batch(equation.discount.complement >= _SINGLE_PRECISION_REACH),
        lambda: _in_single_precision(equation),
        lambda: (equation.rhs, jnp.zeros_like(equation.is_hopeless)),
    )
    return lax.cond(
        any_in_batch(~certified), lambda: _in_double_precision(equation), lambda: solution
    )


def _in_double_precision(equation: Equation) -> PerState:
    """The factorisation is backward stable, which is proof enough until γ is next to 1."""
    if not equation.discount.near_one:
        return _factorize(_plain_matrix(equation), equation.transpose)(equation.rhs)
    # Outside the branches, XLA shares one factorisation between a solve and its derivative.
    is_delicate = any_in_batch(equation.discount.complement < DELICATE)
    matrix = lax.cond(is_delicate, _careful_matrix, _plain_matrix, equation)
    invert = _factorize(matrix, equation.transpose)
    solution = invert(equation.rhs)

    def refined() -> PerState:
        exact = replace(equation, slack=jnp.zeros(()))
        return refine(exact, lambda residual, _: (invert(residual), jnp.zeros(())), solution)

    return lax.cond(is_delicate, refined, lambda: solution)


def _in_single_precision(equation: Equation) -> tuple[PerState, Flag]:
    """Correct from float64 residuals for as long as they keep falling."""
    invert = _factorize(_plain_matrix(equation).astype(jnp.float32), equation.transpose)
    State = tuple[PerState, PerState, Scalar, Scalar]

    def correct(state: State) -> State:
        x, residual, norm, _ = state
        x += norm * invert((residual / norm).astype(jnp.float32)).astype(float)
        residual = equation.rhs + equation.step(x) - x
        return x, residual, equation.norm(residual), norm

    def is_falling(state: State) -> Flag:
        x, _, norm, before = state
        return (norm > equation.goal(equation.norm(x))) & (norm < before / 2)

    norm = equation.norm(equation.rhs)
    start = jnp.zeros_like(equation.rhs), equation.rhs, norm, norm + jnp.inf
    x, _, norm, _ = lax.while_loop(is_falling, correct, start)
    return x, equation.certifies(norm, equation.norm(x)) & ~equation.discount.is_one


def _plain_matrix(equation: Equation) -> Matrix:
    moves = equation.discount.gamma * equation.chain.matrix()
    return jnp.where(jnp.eye(len(moves), dtype=bool), 1 - moves, -moves)


def _careful_matrix(equation: Equation) -> Matrix:
    """I − γP without its excluded states, and with a diagonal that is free of cancellation."""
    moves, leaks = moves_and_leaks(equation.chain.matrix(), equation.discount, equation.excluded)
    is_diagonal = jnp.eye(len(leaks), dtype=bool)
    diagonal = leaks + jnp.where(is_diagonal, 0, moves).sum(axis=1)
    return jnp.where(is_diagonal, diagonal[:, None], -moves)


def _factorize(matrix: Matrix, transpose: bool) -> Callable[[PerState], PerState]:
    """The function that multiplies by the inverse of `matrix`, or of its transpose."""
    # The transpose is already in LAPACK's layout, and its dominant diagonal needs no row swaps.
    factors, _, order = lax.linalg.lu(matrix.T)
    by_rows = factors.T  # In this layout it enters a branch without a copy.

    def invert(rhs: PerState) -> PerState:
        factors = by_rows.T
        if transpose:
            half = solve_triangular(factors, take(rhs, order), lower=True, unit_diagonal=True)
            return solve_triangular(factors, half)
        half = solve_triangular(factors, rhs, trans=1)
        shuffled = solve_triangular(factors, half, trans=1, lower=True, unit_diagonal=True)
        return jnp.zeros_like(shuffled).at[order].set(shuffled, unique_indices=True)

    return invert
