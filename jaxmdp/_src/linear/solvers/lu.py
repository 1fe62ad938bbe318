"""Solving with dense LU factors: LAPACK's, or for a long-lived chain those without subtraction."""

from functools import partial

import jax.numpy as jnp

from jaxmdp._src.linear import tuning
from jaxmdp._src.linear.accuracy import ROUNDING
from jaxmdp._src.linear.cancellation import survives_cancelling
from jaxmdp._src.linear.factors import Factors
from jaxmdp._src.linear.group import Attempt, Group
from jaxmdp._src.support.batch import when
from jaxmdp._src.support.reductions import max_norm
from jaxmdp._src.support.types import Count, Flag

_SLACK_REACH = 1e-8
"""With 1 − γ under this, a residual within a caller's slack can hide any error."""


def dense_lu(group: Group, so_far: Attempt) -> Attempt:
    """Only pivots subtract, so an entry errs by one rounding for each step of the chain's life."""

    def solve(index: Count) -> Attempt:
        equation, known = group.equation(index).magnified(), group.task(index).factors

        def factor() -> Factors:
            moves = equation.moves_and_leaks()[0]
            return Factors.of(jnp.where(jnp.eye(len(moves), dtype=bool), 1 - moves, -moves))

        is_known = isinstance(known, Factors)
        factors = when(~known.is_set, factor, known) if is_known else factor()
        solution = factors.solve(equation.rhs, equation.transpose)

        def is_short_lived() -> Flag:
            """A count of the steps that comes out small has a small residual, and so is right."""
            lifetime = max_norm(factors.solve(jnp.ones_like(solution), False))
            is_enough = ROUNDING * equation.norm(solution) < equation.slack
            is_enough &= equation.discount.complement >= _SLACK_REACH
            is_sure = factors.is_set & ((lifetime * tuning.NEAR_ONE <= 1) | is_enough)
            return is_sure | equation.has_bad_input

        certified = jnp.bool_(True)
        if equation.discount.near_one:
            certified = when(equation.discount.is_near_one, is_short_lived, certified)
        return Attempt(solution / equation.unit, certified, factors)

    return group.map(solve, tuning.WORKSPACE_ENTRIES // group.num_states)


def blocked_gth(group: Group, so_far: Attempt) -> Attempt:
    """Accurate in each entry at any lifetime, unless the right-hand side cancels."""

    def solve(index: Count) -> Attempt:
        equation, factors = group.equation(index).magnified(), group.task(index).factors
        if not (isinstance(factors, Factors) and factors.is_exact):
            factors = Factors.without_subtraction(*equation.moves_and_leaks())
        solve = partial(factors.solve, transpose=equation.transpose)
        solution, certified = solve(equation.rhs), jnp.bool_(True)
        if not group.options.may_cancel:
            certified = survives_cancelling(solve, equation.rhs, solution, equation.discount)
        return Attempt(solution / equation.unit, certified)

    return group.map(solve, tuning.WORKSPACE_ENTRIES // group.num_states)
