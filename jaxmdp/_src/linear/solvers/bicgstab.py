"""BiCGSTAB (van der Vorst, 1992), for large chains that mix slowly, with backups if it falters."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxmdp._src.linear import tuning
from jaxmdp._src.linear.group import Attempt, Group
from jaxmdp._src.linear.preconditioner import Preconditioner
from jaxmdp._src.linear.refinement import Correction, refine
from jaxmdp._src.linear.system import Equation
from jaxmdp._src.support.arrays import dot
from jaxmdp._src.support.types import Count, Flag, PerState, Scalar

UNLIMITED = 2**30
"""A budget of products that only a failure to converge exhausts."""

_SAFE_POWER = 8
"""The steps of the preconditioner in each product. Two take the fewest products in all, but more
damp the oscillating modes that make BiCGSTAB break down, and save work on vectors."""
_FIRST_ROUND = 1024
"""The products after which a round is judged. Each further round is twice as long."""
_DIVERGED = 1e8
_PATIENCE = 30


def bicgstab(group: Group, so_far: Attempt) -> Attempt:
    return _within(UNLIMITED, group, so_far)


def brief_bicgstab(group: Group, so_far: Attempt) -> Attempt:
    """It gives up after as long as an LU would take."""
    return _within(None, group, so_far)


def _within(budget: int | None, group: Group, so_far: Attempt) -> Attempt:
    def solve(index: Count) -> Attempt:
        equation = group.equation(index)
        inverse = Preconditioner.of(equation, on_cpu=group.on_cpu)

        def corrector(residual: PerState, wanted: Scalar, left: Count) -> Correction:
            change, has_arrived, left = correct(
                inverse, residual, wanted, left, budget is None and equation.slack == 0
            )
            return Correction(change, ~has_arrived, left)

        left = products_before_lu(inverse) if budget is None else jnp.int32(budget)
        start, may_cancel = so_far.solutions[index], group.options.may_cancel
        return Attempt(*refine(equation, corrector, left, start, may_cancel=may_cancel)[:2])

    return group.map(solve)


def lu_products(equation: Equation) -> int:
    """How many products cost as much as a sparse LU."""
    kernel = equation.chain.kernel
    visits = tuning.SPARSE_LU_VISITS // (tuning.SCATTER_COST if equation.transpose else 1)
    return max(visits * kernel.shape[0] // kernel.size, 8 * _SAFE_POWER)


def products_before_lu(inverse: Preconditioner) -> Count:
    """As many as an LU costs, and none where BiCGSTAB would need many rounds of refinement."""
    equation = inverse.equation
    # From a few sources, a chain that backups could not solve leaves values of every size.
    is_sparse = (equation.rhs != 0).mean() < tuning.FEW_SOURCES
    is_exact = (equation.slack == 0) | equation.discount.is_one
    is_futile = (
        is_exact & (equation.discount.is_near_one | is_sparse) & ~jnp.asarray(inverse.is_banded)
    )
    return jnp.where(is_futile, 0, lu_products(equation)).astype(jnp.int32)


class _Round(NamedTuple):
    solution: PerState
    residual: PerState
    norm: Scalar
    left: Count
    """The products that may still be made."""
    length: Count
    power: Count
    is_backing_up: Flag


def correct(
    inverse: Preconditioner,
    rhs: PerState,
    wanted: Scalar,
    budget: Count,
    hurries: Flag | bool = False,
) -> tuple[PerState, Flag, Count]:
    """A solution for `rhs`, whether its residual fell to `wanted`, and the budget that is left.

    A round of BiCGSTAB that falters is followed by one of plain steps, which always converge.
    If it `hurries`, it gives up as soon as it falls behind the pace that its budget needs.
    """
    equation = inverse.equation
    longest = min(max(2**21, 256 * len(rhs)), UNLIMITED // 4)
    # Scaling keeps the inner products clear of underflow when the right-hand side is tiny.
    scale = jnp.maximum(equation.norm(rhs), jnp.finfo(rhs.dtype).tiny)
    wanted /= scale

    def advance(state: _Round) -> _Round:
        steps = jnp.minimum(state.length, state.left) // (2 * state.power)
        steps = jnp.maximum(steps, 1)
        pace = jnp.where(hurries, (wanted / state.norm) ** (2 * state.power / state.left), 1)
        end = _iterate(inverse, state, wanted, steps, pace)
        is_late = hurries & (end.steps < steps) & (end.best_norm > wanted)
        falters = end.best_norm > state.norm / 10
        backs_up = falters & (state.power == _SAFE_POWER) & ~state.is_backing_up
        return _Round(
            state.solution + end.best_solution,
            end.best_residual,
            end.best_norm,
            jnp.where(is_late, 0, state.left - 2 * state.power * jnp.maximum(end.steps, 1)),
            jnp.where(backs_up, 1, 2) * state.length,
            jnp.where(falters, _SAFE_POWER, state.power),
            backs_up,
        )

    def unfinished(state: _Round) -> Flag:
        return (state.norm > wanted) & (state.left > 0) & (state.length <= longest)

    # The costlier a product is, the less the vector work of more steps matters.
    power = 2 if equation.chain.kernel.size > _SAFE_POWER * len(rhs) else _SAFE_POWER
    counts = budget, jnp.int32(_FIRST_ROUND), jnp.int32(power)
    start = _Round(
        jnp.zeros_like(rhs), rhs / scale, equation.norm(rhs) / scale, *counts, jnp.bool_(False)
    )
    end = lax.while_loop(unfinished, advance, start)
    return scale * end.solution, end.norm <= wanted, end.left


class _Krylov(NamedTuple):
    solution: PerState
    residual: PerState
    direction: PerState
    overlap: Scalar
    norm: Scalar
    best_solution: PerState
    best_residual: PerState
    best_norm: Scalar
    steps: Count


def _iterate(
    inverse: Preconditioner, begun: _Round, wanted: Scalar, max_steps: Count, pace: Scalar
) -> _Krylov:
    """One round. With α = ω = 1 and β = 0, its steps are those of the preconditioner alone."""
    equation, rhs, is_plain = inverse.equation, begun.residual, begun.is_backing_up
    # A sparse right-hand side is soon orthogonal to the residuals, so it makes a poor shadow.
    shadow = rhs + begun.norm / len(rhs) * scrambled(len(rhs))

    def advance(state: _Krylov) -> _Krylov:
        stride, image = inverse.apply(state.direction, begun.power)
        alpha = jnp.where(is_plain, 1, state.overlap / dot(shadow, image))
        halfway = state.residual - alpha * image
        smoothing, smoothed = inverse.apply(halfway, begun.power)
        omega = jnp.where(is_plain, 1, dot(smoothed, halfway) / dot(smoothed, smoothed))
        omega = jnp.where(jnp.isfinite(omega), omega, 0)
        solution = state.solution + alpha * stride + omega * smoothing
        residual = halfway - omega * smoothed
        overlap, norm = dot(shadow, residual), equation.norm(residual)
        beta = jnp.where(is_plain, 0, overlap / state.overlap * alpha / omega)
        better = (norm < state.best_norm) | is_plain
        return _Krylov(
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

    def unfinished(state: _Krylov) -> Flag:
        healthy = state.norm < _DIVERGED * state.best_norm
        healthy &= state.best_norm <= _PATIENCE * begun.norm * pace**state.steps
        return (state.best_norm > wanted) & healthy & (state.steps < max_steps)

    zero, norm = jnp.zeros_like(rhs), begun.norm
    start = _Krylov(zero, rhs, rhs, dot(shadow, rhs), norm, zero, rhs, norm, jnp.int32(0))
    return lax.while_loop(unfinished, advance, start)


def scrambled(length: int) -> PerState:
    """A fixed vector with entries in [0, 1) that shares no structure with any model."""
    position = jnp.arange(1.0, length + 1)
    return (position * position * 0.6180339887498949) % 1
