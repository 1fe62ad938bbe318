"""The solver for large sparse chains that mix slowly: BiCGSTAB, with backups when it falters."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxmdp._src.kernels.kernel import SHORT_AXIS
from jaxmdp._src.linear.solvers.band import Band
from jaxmdp._src.linear.solvers.refinement import refine
from jaxmdp._src.linear.system import ROUNDING, Equation
from jaxmdp._src.support.arrays import dot
from jaxmdp._src.support.types import Count, Flag, PerState, Scalar

_SAFE_POWER = 8
"""BiCGSTAB runs on I − (γP)^power. A low power takes the fewest products in all, but a high one
damps the oscillating modes that make it break down."""
_FIRST_ROUND = 64
_DIVERGED = 1e8
_LU_PER_STEP = 3000
"""An LU costs as much as S³ / (this × the transitions) steps."""


def solve_iteratively(equation: Equation, start: PerState, *, on_cpu: bool) -> PerState:
    band = _band(equation) if on_cpu else None
    return refine(equation, partial(correct, equation, band=band), start)


def try_iterating(equation: Equation, start: PerState) -> tuple[PerState, Flag]:
    """One round, about as dear on a CPU as a dense LU, and whether its result is certified."""
    length = max(4, len(start) ** 3 // (_LU_PER_STEP * equation.chain.kernel.size))
    size = jnp.maximum(equation.norm(start), equation.norm(equation.rhs) / 2)
    is_futile = equation.discount.is_near_one & (equation.slack == 0) | equation.discount.is_one
    wanted = jnp.where(is_futile, jnp.inf, equation.goal(size) / 2)
    residual = equation.plain_residual(start)
    x = start + correct(equation, residual, wanted, jnp.int32(length), _band(equation))[0]
    certified = equation.certifies(equation.norm(equation.plain_residual(x)), equation.norm(x))
    return x, certified & ~is_futile


def _band(equation: Equation) -> Band | None:
    """A chain with long rows is seldom banded, and looking would be slow to compile."""
    return Band.of(equation) if equation.chain.kernel.width <= SHORT_AXIS else None


class _Preconditioner(NamedTuple):
    """An approximate inverse M: that of the band if it dominates, or else I + γP + (γP)² + …"""

    equation: Equation
    band: Band | None
    power: Count

    def apply(self, y: PerState) -> PerState:
        first, is_banded = self._begin(y)
        terms = jnp.where(is_banded, 1, self.power)
        return lax.fori_loop(1, terms, lambda _, x: y + self.equation.step(x), first)

    def leftover(self, y: PerState) -> PerState:
        """y − (I − γP) M y. For the series, that is (γP)^power y."""
        first, is_banded = self._begin(y)
        steps = jnp.where(is_banded, 1, self.power)
        return lax.fori_loop(0, steps, lambda _, x: self.equation.step(x), first) + (y - first)

    def _begin(self, y: PerState) -> tuple[PerState, Flag | bool]:
        if self.band is None:
            return y, False
        return lax.cond(self.band.dominates, self.band.solve, lambda y: y, y), self.band.dominates


class _Round(NamedTuple):
    solution: PerState
    residual: PerState
    norm: Scalar
    length: Count
    power: Count


def correct(
    equation: Equation,
    rhs: PerState,
    wanted: Scalar,
    only_round: Count | None = None,
    band: Band | None = None,
) -> tuple[PerState, Scalar]:
    """Alternate BiCGSTAB with backups, which always converge, in rounds that double in length.

    It returns a correction and the norm of its residual. `only_round` is the length of just one.
    """
    first = jnp.int32(_FIRST_ROUND) if only_round is None else only_round
    longest = max(2**17, min(16 * len(rhs), 2**29)) if only_round is None else only_round
    # Scaling keeps the inner products clear of underflow when the right-hand side is tiny.
    scale = jnp.maximum(equation.norm(rhs), jnp.finfo(rhs.dtype).tiny)
    wanted = jnp.maximum(wanted / scale, 1e3 * ROUNDING)

    def advance(state: _Round) -> _Round:
        inverse = _Preconditioner(equation, band, state.power)

        def back_up(state: _Round) -> _Round:
            residual = inverse.leftover(state.residual)
            solution = state.solution + state.residual
            return _Round(
                solution, residual, equation.norm(residual), state.length - 1, state.power
            )

        steps = state.length * (_SAFE_POWER // state.power)
        gained, residual, norm = _bicgstab(inverse, state.residual, wanted, steps)
        falters = norm > state.norm / 10
        backups = jnp.where(falters & (state.power == _SAFE_POWER), 2 * state.length, 0)
        ended = lax.while_loop(
            lambda state: (state.length > 0) & (state.norm > wanted),
            back_up,
            _Round(gained, residual, norm, backups, state.power),
        )
        return ended._replace(
            solution=state.solution + inverse.apply(ended.solution),
            length=2 * state.length,
            power=jnp.where(falters, _SAFE_POWER, state.power),
        )

    # The dearer a product is, the less the vector work of more steps matters.
    is_dear = only_round is None and equation.chain.kernel.size > 8 * len(rhs)
    power = jnp.int32(2 if is_dear else _SAFE_POWER)
    start = _Round(jnp.zeros_like(rhs), rhs / scale, equation.norm(rhs) / scale, first, power)
    end = lax.while_loop(
        lambda state: (state.norm > wanted) & (state.length <= longest), advance, start
    )
    return scale * end.solution, scale * end.norm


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
    inverse: _Preconditioner, rhs: PerState, wanted: Scalar, max_steps: Count
) -> tuple[PerState, PerState, Scalar]:
    """The iterate with the least residual, which may be zero; that residual; and its norm."""
    equation = inverse.equation
    # A sparse right-hand side is soon orthogonal to the residuals, so it makes a poor shadow.
    shadow = rhs + equation.norm(rhs) / len(rhs) * _scrambled(len(rhs))

    def advance(state: _State) -> _State:
        image = state.direction - inverse.leftover(state.direction)
        alpha = state.overlap / dot(shadow, image)
        halfway = state.residual - alpha * image
        smoothed = halfway - inverse.leftover(halfway)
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
