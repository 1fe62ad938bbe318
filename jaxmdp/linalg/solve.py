"""The one linear solve, and its derivative."""

from dataclasses import dataclass, replace
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad
from jaxtyping import Array

from jaxmdp.linalg.strategy import Task, solve_batch
from jaxmdp.linalg.system import System
from jaxmdp.support.arrays import is_float
from jaxmdp.support.batch import Batch
from jaxmdp.support.derivatives import is_zero, sparse_jvp, undifferentiable_at
from jaxmdp.support.types import PerState, Scalar
from jaxmdp.support.wide import bind, wide_primitive

TOLERANCE = {np.dtype(np.float32): 2e-7, np.dtype(np.float64): 1e-9}
"""The relative error that a solve may leave, before its result is rounded."""


def solve(
    system: System,
    rhs: PerState,
    *,
    transpose: bool = False,
    slack: Scalar | float = 0.0,
    guess: PerState | None = None,
) -> PerState:
    """x = (I − γP)⁻¹ rhs, or (I − γPᵀ)⁻¹ rhs, and NaN where that could not be certified.

    A positive `slack` also accepts any x whose residual is that small. A `guess` may save time.
    """
    chex.assert_shape(rhs, system.kernel.shape[:1])
    task = Task(rhs, jnp.asarray(slack, rhs.dtype), system, jax.lax.stop_gradient(guess))
    is_partial = guess is not None or not isinstance(slack, float)
    return bind(_solve_p, _Solve(transpose, TOLERANCE[rhs.dtype], is_partial), task, like=rhs)


@dataclass(frozen=True)
class _Solve:
    transpose: bool
    tolerance: float
    is_partial: bool

    def __call__(self, batch: Batch, *, on_cpu: bool) -> Array:
        return solve_batch(batch, self.transpose, self.tolerance, self.is_partial, on_cpu)


def _jvp(primals: list[Array], tangents: list[Any], **params: Any) -> tuple[list, list]:
    """x = b + γPx gives dx = (I − γP)⁻¹ (db + d(γP) x): one more solve, however x was found."""
    [solution] = _solve_p.bind(*primals, **params)
    structure, depth = params["structure"], params["depth"]

    def step(member: tuple[Task, PerState]) -> PerState:
        task, x = member
        policy, legal = task.system.policy, task.system.legal
        if legal is not None and is_float(policy):
            policy = jnp.where(legal, policy, jax.lax.stop_gradient(policy))
        if task.system.exits is not None:
            policy = undifferentiable_at(task.system.exits & task.system.discount.is_one, policy)
        chain = task.system.kernel.weighted(policy)
        moved = chain.push(x) if params["routine"].transpose else chain.expect(x)
        return task.system.discount.gamma * moved

    def steps(leaves: list[Array]) -> Array:
        return Batch.of((structure.unflatten(leaves), solution), depth).vmap(step)

    rhs_tangent, _, *system_tangents = tangents
    terms = [] if is_zero(rhs_tangent) else [rhs_tangent]
    if not all(map(is_zero, system_tangents)):
        terms.append(
            sparse_jvp(lambda leaves: steps([*primals[:2], *leaves]), primals[2:], system_tangents)
        )
    if not terms:
        return [solution], [ad.Zero(jax.typeof(solution))]
    return [solution], _solve_p.bind(sum(terms[1:], terms[0]), *primals[1:], **params)


def _transpose(
    cotangents: list[Any], rhs: Any, *others: Array, routine: _Solve, **params: Any
) -> list:
    unused = [None] * len(others)
    if is_zero(cotangents[0]):
        return [None, *unused]
    flipped = replace(routine, transpose=not routine.transpose)
    [adjoint] = _solve_p.bind(cotangents[0], *others, routine=flipped, **params)
    shared = tuple(axis for axis in range(params["depth"]) if rhs.aval.shape[axis] == 1)
    return [adjoint.sum(axis=shared, keepdims=True), *unused]


_solve_p = wide_primitive("markov_solve")
ad.primitive_jvps[_solve_p] = _jvp
ad.primitive_transposes[_solve_p] = _transpose
