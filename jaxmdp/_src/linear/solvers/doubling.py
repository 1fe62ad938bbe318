"""Deterministic chains, solved by doubling the length of each step.

(I − G)⁻¹ = (I + G)(I + G²)(I + G⁴)…, and each power of G still has one entry in a row. So a path or
a cycle of any length takes a few dozen passes, where a Krylov method needs one for each state.
"""

from functools import partial

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxmdp._src.linear import tuning
from jaxmdp._src.linear.cancellation import survives_cancelling
from jaxmdp._src.linear.group import Attempt, Group
from jaxmdp._src.linear.system import Equation
from jaxmdp._src.support.arrays import take
from jaxmdp._src.support.types import Count, Flag, PerState, Scalar

_UNDERFLOW = -709.0
"""The logarithm of the least discount that float64 holds."""

type _Leap = tuple[PerState, Int[Array, "S"], Scalar, Scalar]
"""The sum so far, and where a step leads, the logarithm of its discount, and its length."""


def doubling(group: Group, so_far: Attempt) -> Attempt:
    def solve_one(index: Count) -> Attempt:
        equation = group.equation(index)
        solve = partial(_double, equation)
        solution, certified = solve(equation.rhs), ~equation.has_bad_input
        if not group.options.may_cancel:
            certified &= survives_cancelling(solve, equation.rhs, solution, equation.discount)
        return Attempt(solution, certified)

    return group.map(solve_one, group.chunk(group.num_states, tuning.CACHE_ENTRIES // 8))


def _double(equation: Equation, rhs: PerState) -> PerState:
    listed = equation.chain.kernel.sole_successors()
    assert listed is not None
    successors = listed[:, 0]
    discount = equation.discount
    if equation.excluded is not None:
        # A path stops at an excluded state, so a long step must not jump over it.
        states = jnp.arange(len(successors), dtype=successors.dtype)
        successors = jnp.where(equation.excluded, states, successors)

    def double(state: _Leap) -> _Leap:
        x, ahead, log_weight, length = state
        moved = jnp.zeros_like(x).at[ahead].add(x) if equation.transpose else take(x, ahead)
        x = equation.restrict(x + jnp.exp(log_weight) * moved)
        return x, take(ahead, ahead), 2 * log_weight, 2 * length

    def unfinished(state: _Leap) -> Flag:
        # At γ = 1 every path has left the transient states once it is as long as there are states.
        return jnp.where(discount.is_one, state[3] < len(successors), state[2] > _UNDERFLOW)

    log_gamma = jnp.where(
        discount.gamma > 0.5, jnp.log1p(-discount.complement), jnp.log(discount.gamma)
    )
    return lax.while_loop(unfinished, double, (rhs, successors, log_gamma, jnp.ones(())))[0]
