"""Backups with the slowest mode removed: the quickest solver for a chain that mixes fast."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxmdp.linalg.system import Equation
from jaxmdp.support.types import Flag, PerState, Scalar

_TYPICAL_REDUCTION = 1e-12
_PATIENCE = 4.0


class _State(NamedTuple):
    backed_up: PerState
    shift: Scalar
    residual: Scalar
    size: Scalar
    envelope: Scalar


def accelerated_backups(equation: Equation, budget: int) -> tuple[PerState, Flag]:
    """The last iterate, and whether it is certified.

    Each step adds the constant that cancels the mean residual, so the error falls with the chain's
    second eigenvalue and not with γ. The transpose has the same rate by starting with the right total
    mass, which backups keep. It gives up once it is not on course to end within `budget`.
    """
    discount = equation.discount
    gain = jnp.where(discount.is_one, 0, discount.gamma / discount.complement)
    first = equation.rhs + gain * (equation.rhs if equation.transpose else equation.rhs.mean())
    pace = _TYPICAL_REDUCTION ** (1 / budget)

    def advance(state: _State) -> _State:
        x = equation.restrict(state.backed_up + state.shift)
        backed_up = equation.rhs + equation.step(x)
        change = backed_up - x
        residual = equation.norm(change)
        envelope = jnp.where(jnp.isinf(state.envelope), _PATIENCE * residual, pace * state.envelope)
        shift = state.shift if equation.transpose else gain * change.mean()
        return _State(backed_up, shift, residual, equation.norm(backed_up), envelope)

    def on_course(state: _State) -> Flag:
        return (state.residual > equation.goal(state.size)) & (state.residual <= state.envelope)

    size = equation.norm(first)
    start = _State(first, jnp.zeros_like(size), size, size, jnp.full_like(size, jnp.inf))
    end = lax.while_loop(on_course, advance, start)
    return end.backed_up, equation.certifies(end.residual, end.size)
