"""Deterministic chains, solved by doubling the length of each step.

(I − G)⁻¹ = (I + G)(I + G²)(I + G⁴)…, and each power of G still has one entry in a row. So a path or
a cycle of any length takes a few dozen passes, where a Krylov method needs one for each state.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxmdp._src.linear.system import Equation
from jaxmdp._src.support.arrays import take
from jaxmdp._src.support.types import Flag, PerState, Scalar

_NEGLIGIBLE = -80.0
"""The logarithm of a discount under which the rest of a path cannot show in float64."""
_State = tuple[PerState, Int[Array, "S"], Scalar, Scalar]


def solve_by_doubling(equation: Equation, successors: Int[Array, "S"]) -> PerState:
    discount = equation.discount
    if equation.excluded is not None:
        # A path stops at an excluded state, so a long step must not jump over it.
        states = jnp.arange(len(successors), dtype=successors.dtype)
        successors = jnp.where(equation.excluded, states, successors)

    def double(state: _State) -> _State:
        x, ahead, log_weight, length = state
        moved = jnp.zeros_like(x).at[ahead].add(x) if equation.transpose else take(x, ahead)
        x = equation.restrict(x + jnp.exp(log_weight) * moved)
        return x, take(ahead, ahead), 2 * log_weight, 2 * length

    def unfinished(state: _State) -> Flag:
        # At γ = 1 every path has left the transient states once it is as long as there are states.
        return jnp.where(discount.is_one, state[3] < len(successors), state[2] > _NEGLIGIBLE)

    log_gamma = jnp.where(
        discount.gamma > 0.5, jnp.log1p(-discount.complement), jnp.log(discount.gamma)
    )
    solution = lax.while_loop(
        unfinished, double, (equation.rhs, successors, log_gamma, jnp.ones(()))
    )[0]
    return jnp.where(equation.is_hopeless, jnp.nan, solution)
