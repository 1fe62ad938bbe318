"""Backups with the slowest mode removed: the quickest solver for a chain that mixes fast."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.lax import optimization_barrier

from jaxmdp._src.linear.system import Equation
from jaxmdp._src.support.batch import any_in_batch
from jaxmdp._src.support.types import Count, Flag, PerState, Scalar

_TYPICAL_REDUCTION = 1e-12
_PATIENCE = 4.0


class _State(NamedTuple):
    solution: PerState
    change: PerState
    """What one plain backup would add to the solution: its residual."""
    residual: Scalar
    size: Scalar
    envelope: Scalar


def accelerated_backups(
    equation: Equation, budget: int, stride: int, guess: PerState | None = None
) -> tuple[PerState, Flag]:
    """The last iterate, and whether it is certified.

    Each step adds the constant that cancels the mean residual, so the error falls with the chain's
    second eigenvalue and not with γ. The transpose gets that rate by keeping the right total mass.
    Every `stride` steps, it gives up unless it is on course to end within `budget` of them.
    """
    discount, chain, rhs = equation.discount, equation.chain, equation.rhs
    lifetime = jnp.where(discount.is_one, 1, 1 / discount.complement)
    pace = _TYPICAL_REDUCTION ** (stride / budget)
    # A state that tends to stay put is a slow mode of its own, which Jacobi's scaling removes.
    staying = chain.kernel.staying()
    stay = 1 if staying is None else 1 / (1 - discount.gamma * chain.average(staying))
    # Without that scaling, one shift in each stride does as well, in fewer passes.
    plain_steps = stride - 1 if staying is None else 0
    # Missing mass goes where the right-hand side is, so that unreachable states stay at 0.
    sources = jnp.nan_to_num(jnp.abs(rhs) / equation.norm(rhs))

    def back_up(_: Count | int, pair: tuple[PerState, PerState]) -> tuple[PerState, PerState]:
        x, change = pair
        if equation.transpose:
            scaled = stay * change
            change = scaled + (lifetime * change.sum() - scaled.sum()) * sources
        else:
            mean = change.mean()
            change = stay * (change - mean) + lifetime * mean
        x = equation.restrict(x + change)
        for _ in range(plain_steps):
            x = rhs + equation.step(optimization_barrier(x))
        x = optimization_barrier(x) if plain_steps else x
        return x, optimization_barrier(equation.plain_residual(x))

    def advance(state: _State) -> _State:
        x, change = lax.fori_loop(0, stride - plain_steps, back_up, (state.solution, state.change))
        residual = equation.norm(change)
        envelope = jnp.where(jnp.isinf(state.envelope), _PATIENCE * residual, pace * state.envelope)
        return _State(x, change, residual, equation.norm(x), envelope)

    def on_course(state: _State) -> Flag:
        # More steps do no harm to a member that is done, and cost less than holding it still.
        is_far = state.residual > equation.goal(state.size)
        return any_in_batch(is_far & (state.residual <= state.envelope))

    x, change = (
        (jnp.zeros_like(rhs), rhs) if guess is None else (guess, equation.plain_residual(guess))
    )
    norm = equation.norm(change)
    start = _State(x, change, norm, 0 * norm, norm + jnp.inf)
    end = lax.while_loop(on_course, advance, start)
    return end.solution + end.change, equation.certifies(end.residual, end.size)
