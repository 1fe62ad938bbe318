"""Backups with the slowest mode removed: the quickest solver for a chain that mixes fast."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxmdp.linalg.system import Equation
from jaxmdp.support.types import Flag, PerState, Scalar

_TYPICAL_REDUCTION = 1e-12
_PATIENCE = 4.0


class _State(NamedTuple):
    solution: PerState
    change: PerState
    """What one plain backup would add to the solution: its residual."""
    residual: Scalar
    size: Scalar
    envelope: Scalar


def accelerated_backups(equation: Equation, budget: int) -> tuple[PerState, Flag]:
    """The last iterate, and whether it is certified.

    Each step adds the constant that cancels the mean residual, so the error falls with the chain's
    second eigenvalue and not with γ. The transpose gets that rate by starting with the right total
    mass, which backups keep. It gives up once it is not on course to end within `budget` steps.
    """
    discount, chain = equation.discount, equation.chain
    lifetime = jnp.where(discount.is_one, 1, 1 / discount.complement)
    pace = _TYPICAL_REDUCTION ** (1 / budget)
    # A state that tends to stay put is a slow mode of its own, which Jacobi's scaling removes.
    staying = None if equation.transpose else chain.kernel.staying()
    stay = 1 if staying is None else 1 / (1 - discount.gamma * chain.average(staying))

    def advance(state: _State) -> _State:
        if equation.transpose:
            step = jnp.where(jnp.isinf(state.envelope), lifetime, 1) * state.change
        else:
            mean = state.change.mean()
            step = stay * (state.change - mean) + lifetime * mean
        x = equation.restrict(state.solution + step)
        change = equation.rhs + equation.step(x) - x
        residual = equation.norm(change)
        envelope = jnp.where(jnp.isinf(state.envelope), _PATIENCE * residual, pace * state.envelope)
        return _State(x, change, residual, equation.norm(x), envelope)

    def on_course(state: _State) -> Flag:
        return (state.residual > equation.goal(state.size)) & (state.residual <= state.envelope)

    norm = equation.norm(equation.rhs)
    start = _State(jnp.zeros_like(equation.rhs), equation.rhs, norm, 0 * norm, norm + jnp.inf)
    end = lax.while_loop(on_course, advance, start)
    return end.solution + end.change, equation.certifies(end.residual, end.size)
