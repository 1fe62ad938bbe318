"""Solving by an LU factorisation of the dense matrix."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, Int

from jaxmdp.linalg.refinement import refine
from jaxmdp.linalg.system import Equation, moves_and_leaks
from jaxmdp.support.arrays import take
from jaxmdp.support.batch import any_in_batch
from jaxmdp.support.types import Flag, Matrix, PerState, Scalar, pytree

_SINGLE_PRECISION_REACH = 2e-5
"""The least 1 − γ at which corrections from float32 factors converge quickly."""


@pytree
class Factors:
    """The LU factors of I − γP, which serve its transpose too."""

    packed: Float[Array, "S*S"]
    """Column by column. As a matrix, XLA would transpose them at the edge of every branch."""
    order: Int[Array, "S"]
    is_set: Flag

    @classmethod
    def of(cls, matrix: Matrix) -> "Factors":
        # The transpose is already in LAPACK's layout, and its dominant diagonal needs no row swaps.
        factors, _, order = lax.linalg.lu(matrix.T)
        return cls(factors.T.ravel(), order, jnp.bool_(True))

    @classmethod
    def blank(cls, num_states: int, *batch: int) -> "Factors":
        """Room for float32 factors."""
        return cls(
            jnp.zeros((*batch, num_states**2), jnp.float32),
            jnp.zeros((*batch, num_states), jnp.int32),
            jnp.zeros(batch, bool),
        )

    @property
    def is_exact(self) -> bool:
        return self.packed.dtype == jnp.float64

    def solve(self, rhs: PerState, transpose: bool) -> PerState:
        factors, order = self.packed.reshape(len(rhs), len(rhs)).T, self.order
        if transpose:
            half = solve_triangular(factors, take(rhs, order), lower=True, unit_diagonal=True)
            return solve_triangular(factors, half)
        half = solve_triangular(factors, rhs, trans=1)
        shuffled = solve_triangular(factors, half, trans=1, lower=True, unit_diagonal=True)
        return jnp.zeros_like(shuffled).at[order].set(shuffled, unique_indices=True)


def may_batch_factoring() -> bool:
    """On a CPU, jaxlib 0.10 can deadlock in a batched LU."""
    return jax.__version_info__ >= (0, 11, 2)


def exact_factors(equation: Equation) -> Factors:
    if not equation.discount.near_one:
        return Factors.of(plain_matrix(equation))
    # Outside the branches, XLA shares one factorisation between a solve and its derivative.
    is_delicate = any_in_batch(equation.discount.is_delicate)
    return Factors.of(lax.cond(is_delicate, _careful_matrix, plain_matrix, equation))


def solve_directly(equation: Equation, factors: Factors | None = None) -> PerState:
    """Float64 factors are backward stable, which is proof enough until γ is next to 1."""
    factors = factors or exact_factors(equation)
    solution = factors.solve(equation.rhs, equation.transpose)
    if not equation.discount.near_one:
        return solution

    def refined() -> PerState:
        return refine(
            replace(equation, slack=jnp.zeros(())),
            lambda residual, _: (factors.solve(residual, equation.transpose), jnp.zeros(())),
            solution,
        )

    return lax.cond(any_in_batch(equation.discount.is_delicate), refined, lambda: solution)


def rough_factors(equation: Equation, known: Factors | None) -> Factors:
    """Float32 factors, unless they are `known` already or would be of no use."""
    is_wanted = equation.discount.complement >= _SINGLE_PRECISION_REACH
    return lax.cond(
        any_in_batch(is_wanted if known is None else is_wanted & ~known.is_set),
        lambda: Factors.of(plain_matrix(equation).astype(jnp.float32)),
        lambda: known or Factors.blank(len(equation.rhs)),
    )


def correct_from(factors: Factors, equation: Equation) -> tuple[PerState, Flag]:
    """Correct from float64 residuals for as long as they keep falling, and say if that sufficed."""
    State = tuple[PerState, PerState, Scalar, Scalar]

    def correct(state: State) -> State:
        x, residual, norm, _ = state
        scaled = (residual / norm).astype(jnp.float32)
        x += norm * factors.solve(scaled, equation.transpose).astype(float)
        residual = equation.plain_residual(x)
        return x, residual, equation.norm(residual), norm

    def is_falling(state: State) -> Flag:
        x, _, norm, before = state
        return factors.is_set & (norm > equation.goal(equation.norm(x))) & (norm < before / 2)

    norm = equation.norm(equation.rhs)
    start = jnp.zeros_like(equation.rhs), equation.rhs, norm, norm + jnp.inf
    x, _, norm, _ = lax.while_loop(is_falling, correct, start)
    return x, equation.certifies(norm, equation.norm(x)) & ~equation.discount.is_one


def plain_matrix(equation: Equation) -> Matrix:
    moves = equation.discount.gamma * equation.chain.matrix()
    return jnp.where(jnp.eye(len(moves), dtype=bool), 1 - moves, -moves)


def _careful_matrix(equation: Equation) -> Matrix:
    """I − γP without its excluded states, and with a diagonal that is free of cancellation."""
    moves, leaks = moves_and_leaks(equation.chain.matrix(), equation.discount, equation.excluded)
    is_diagonal = jnp.eye(len(leaks), dtype=bool)
    diagonal = leaks + jnp.where(is_diagonal, 0, moves).sum(axis=1)
    return jnp.where(is_diagonal, diagonal[:, None], -moves)
