"""Solving by an LU factorisation of the dense matrix."""

from functools import partial

import jax.numpy as jnp
from jax import lax

from jaxmdp._src.linear.cancellation import unless_cancelled
from jaxmdp._src.linear.factors import Factors
from jaxmdp._src.linear.system import ROUNDING, Equation, moves_and_leaks
from jaxmdp._src.linear.tuning import NEAR_ONE
from jaxmdp._src.support.arrays import max_norm
from jaxmdp._src.support.batch import any_in_batch
from jaxmdp._src.support.types import Flag, Matrix, PerState, Scalar

_SINGLE_PRECISION_REACH = 2e-5
"""The least 1 − γ at which corrections from float32 factors converge quickly."""
_SLACK_REACH = 1e-8
"""With 1 − γ under this, a residual within a caller's slack can hide any error."""


def lu_factors(equation: Equation, known: Factors | None = None) -> Factors:
    """Float64 factors, unless they are `known` already."""
    if known is None or known.packed.dtype != jnp.float64:
        return Factors.of(_matrix(equation))
    if known.is_exact:
        return known
    return lax.cond(any_in_batch(~known.is_set), lambda: lu_factors(equation), lambda: known)


def solve_directly(
    equation: Equation, factors: Factors | None = None, *, may_cancel: bool = True
) -> PerState:
    """LU is backward stable, which proves it accurate unless the chain lives very long."""
    factors = factors or lu_factors(equation)
    solution = factors.solve(equation.rhs, equation.transpose)
    if factors.is_exact or not equation.discount.near_one:
        return solution

    def is_in_doubt() -> Flag:
        """A count of the steps that comes out small has a small residual, and so is right."""
        lifetime = max_norm(factors.solve(jnp.ones_like(solution), False))
        is_enough = ROUNDING * equation.norm(solution) < equation.slack
        is_enough &= equation.discount.complement >= _SLACK_REACH
        is_sure = factors.is_set & ((lifetime * NEAR_ONE <= 1) | is_enough)
        return any_in_batch(~is_sure & ~equation.is_hopeless)

    def without_subtraction() -> PerState:
        solve = partial(exact_factors(equation).solve, transpose=equation.transpose)
        exact = solve(equation.rhs)
        return (
            exact if may_cancel else unless_cancelled(solve, equation.rhs, exact, equation.discount)
        )

    return lax.cond(
        lax.cond(any_in_batch(equation.discount.is_near_one), is_in_doubt, lambda: False),
        without_subtraction,
        lambda: solution,
    )


def exact_factors(equation: Equation) -> Factors:
    return Factors.without_subtraction(
        *moves_and_leaks(equation.chain.matrix(), equation.discount, equation.excluded)
    )


def rough_factors(equation: Equation, known: Factors | None) -> Factors:
    """Float32 factors, unless they are `known` already or would be of no use."""
    is_wanted = equation.discount.complement >= _SINGLE_PRECISION_REACH
    return lax.cond(
        any_in_batch(is_wanted if known is None else is_wanted & ~known.is_set),
        lambda: Factors.of(_matrix(equation), jnp.float32),
        lambda: known or Factors.blank(len(equation.rhs)),
    )


def correct_from(factors: Factors, equation: Equation) -> tuple[PerState, Flag]:
    """Correct from float64 residuals for as long as they keep falling, and say if that sufficed."""
    State = tuple[PerState, PerState, Scalar, Scalar]

    def correct(state: State) -> State:
        x, residual, norm, _ = state
        x += norm * factors.solve(residual / norm, equation.transpose)
        residual = equation.plain_residual(x)
        return x, residual, equation.norm(residual), norm

    def is_falling(state: State) -> Flag:
        x, _, norm, before = state
        return factors.is_set & (norm > equation.goal(equation.norm(x))) & (norm < before / 2)

    norm = equation.norm(equation.rhs)
    start = jnp.zeros_like(equation.rhs), equation.rhs, norm, norm + jnp.inf
    x, _, norm, _ = lax.while_loop(is_falling, correct, start)
    return x, equation.certifies(norm, equation.norm(x)) & ~equation.discount.is_one


def _matrix(equation: Equation) -> Matrix:
    """I − γP, without the moves into or out of its excluded states."""
    moves = moves_and_leaks(equation.chain.matrix(), equation.discount, equation.excluded)[0]
    return jnp.where(jnp.eye(len(moves), dtype=bool), 1 - moves, -moves)
