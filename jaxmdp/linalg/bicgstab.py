"""The solver for large sparse chains that mix slowly: BiCGSTAB, with backups when it falters."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxmdp.linalg.refinement import refine
from jaxmdp.linalg.system import ROUNDING, Equation
from jaxmdp.support.arrays import dot
from jaxmdp.support.types import Count, Flag, PerState, Scalar

_POWER = 8
"""BiCGSTAB runs on I − (γP)^_POWER, which damps the oscillating modes that make it break down."""
_FIRST_ROUND = 64
_DIVERGED = 1e8


def solve_iteratively(equation: Equation, start: PerState | None) -> PerState:
    return refine(equation, partial(correct, equation), start)


def _leap(equation: Equation, x: PerState) -> PerState:
    """(γP)^_POWER x."""
    return lax.fori_loop(0, _POWER, lambda _, x: equation.step(x), x)


class _Round(NamedTuple):
    solution: PerState
    residual: PerState
    norm: Scalar
    length: Count


def correct(
    equation: Equation, rhs: PerState, wanted: Scalar, only_round: Count | None = None
) -> tuple[PerState, Scalar]:
    """Alternate BiCGSTAB with backups, which always converge, in rounds that double in length.

    It returns a correction and the norm of its residual. `only_round` is the length of just one.
    """
    first = jnp.int32(_FIRST_ROUND) if only_round is None else only_round
    longest = max(2**17, min(16 * len(rhs), 2**29)) if only_round is None else only_round
    # Scaling keeps the inner products clear of underflow when the right-hand side is tiny.
    scale = jnp.maximum(equation.norm(rhs), jnp.finfo(rhs.dtype).tiny)
    wanted = jnp.maximum(wanted / scale, 1e3 * ROUNDING)

    def back_up(state: _Round) -> _Round:
        residual = _leap(equation, state.residual)
        solution = state.solution + state.residual
        return _Round(solution, residual, equation.norm(residual), state.length - 1)

    def advance(state: _Round) -> _Round:
        gained, residual, norm = _bicgstab(equation, state.residual, wanted, state.length)
        backups = jnp.where(norm > state.norm / 10, 2 * state.length, 0)
        ended = lax.while_loop(
            lambda state: (state.length > 0) & (state.norm > wanted),
            back_up,
            _Round(state.solution + gained, residual, norm, backups),
        )
        return ended._replace(length=2 * state.length)

    start = _Round(jnp.zeros_like(rhs), rhs / scale, equation.norm(rhs) / scale, first)
    end = lax.while_loop(
        lambda state: (state.norm > wanted) & (state.length <= longest), advance, start
    )
    # I − G^n = (I − G)(I + G + … + G^(n−1)), so the correction is that sum times the solution.
    correction = lax.fori_loop(
        1, _POWER, lambda _, x: end.solution + equation.step(x), end.solution
    )
    return scale * correction, scale * end.norm


class _State(NamedTuple):
    solution: PerState
    residual: PerState
    direction: PerState
    overlap: Scalar
    norm: Scalar
    best_solution: PerState
    best_residual: PerState
    best_norm: Scalar
    steps: Count


def _bicgstab(
    equation: Equation, rhs: PerState, wanted: Scalar, max_steps: Count
) -> tuple[PerState, PerState, Scalar]:
    """The iterate with the least residual, which may be zero; that residual; and its norm."""
    # A sparse right-hand side is soon orthogonal to the residuals, so it makes a poor shadow.
    shadow = rhs + equation.norm(rhs) / len(rhs) * _scrambled(len(rhs))

    def advance(state: _State) -> _State:
        image = state.direction - _leap(equation, state.direction)
        alpha = state.overlap / dot(shadow, image)
        halfway = state.residual - alpha * image
        smoothed = halfway - _leap(equation, halfway)
        omega = jnp.nan_to_num(dot(smoothed, halfway) / dot(smoothed, smoothed))
        solution = state.solution + alpha * state.direction + omega * halfway
        residual = halfway - omega * smoothed
        overlap, norm = dot(shadow, residual), equation.norm(residual)
        beta = overlap / state.overlap * alpha / omega
        better = norm < state.best_norm
        return _State(
            solution,
            residual,
            residual + beta * (state.direction - omega * image),
            overlap,
            norm,
            jnp.where(better, solution, state.best_solution),
            jnp.where(better, residual, state.best_residual),
            jnp.where(better, norm, state.best_norm),
            state.steps + 1,
        )

    def unfinished(state: _State) -> Flag:
        healthy = state.norm < _DIVERGED * state.best_norm
        return (state.best_norm > wanted) & healthy & (state.steps < max_steps)

    zero, norm = jnp.zeros_like(rhs), equation.norm(rhs)
    start = _State(zero, rhs, rhs, dot(shadow, rhs), norm, zero, rhs, norm, jnp.int32(0))
    end = lax.while_loop(unfinished, advance, start)
    return end.best_solution, end.best_residual, end.best_norm


def _scrambled(length: int) -> PerState:
    """A fixed vector with entries in [0, 1) that shares no structure with any model."""
    position = jnp.arange(1.0, length + 1)
    return (position * position * 0.6180339887498949) % 1
