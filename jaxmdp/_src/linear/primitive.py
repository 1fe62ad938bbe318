"""The one linear solve, and its derivative."""

import math
from dataclasses import replace
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad
from jax.lax import stop_gradient
from jaxtyping import Array

from jaxmdp._src.linear.factors import Factors
from jaxmdp._src.linear.group import (
    FACTORABLE,
    WORTH_ITERATING,
    Options,
    Solved,
    Task,
    factoring_chunk,
)
from jaxmdp._src.linear.plan import TINY, solve_batch
from jaxmdp._src.linear.solvers.lu import exact_factors
from jaxmdp._src.linear.system import Equation, System
from jaxmdp._src.support.arrays import default_float, is_float
from jaxmdp._src.support.batch import Batch
from jaxmdp._src.support.derivatives import is_zero, sparse_jvp, undifferentiable_at
from jaxmdp._src.support.float64 import (
    KeepDtype,
    bind,
    float64_primitive,
    in_float64,
    types_of,
    with_batch_axis,
)
from jaxmdp._src.support.types import PerState, Scalar

TOLERANCE = {np.dtype(np.float32): 2e-7, np.dtype(np.float64): 1e-9}
"""The relative error that a solve may leave, before its result is rounded."""

_MOST_KEPT = 2**21
"""The most entries of factors that a solve hands on. Clearing room for them is never free."""


def solve(
    system: System,
    rhs: PerState,
    *,
    transpose: bool = False,
    slack: Scalar | float = 0.0,
    guess: PerState | None = None,
    factors: Factors | None = None,
    may_cancel: bool = True,
) -> PerState:
    """x = (I − γP)⁻¹ rhs, or (I − γPᵀ)⁻¹ rhs, and NaN where that could not be certified.

    A positive `slack` also accepts any x whose residual is that small. A `guess` may save time, as
    may the `factors` of the same system. Unless it `may_cancel`, x is also NaN if it is lost in the
    rounding of terms of both signs.
    """
    chex.assert_shape(rhs, system.kernel.shape[:1])
    task = Task(
        rhs, jnp.asarray(slack, rhs.dtype), system, stop_gradient(guess), KeepDtype(factors)
    )
    is_partial = guess is not None or not isinstance(slack, float)
    routine = _Solve(transpose, TOLERANCE[rhs.dtype], is_partial, may_cancel)
    return bind(_solve_p, routine, task, like=rhs)


def solve_and_keep(
    system: System, rhs: PerState, *, transpose: bool, guess: PerState | None
) -> tuple[PerState, Factors | None]:
    """`solve`, and whatever factors it came to need."""
    task = Task(rhs, jnp.zeros((), rhs.dtype), system, stop_gradient(guess), KeepDtype(None))
    routine = _Solve(transpose, TOLERANCE[rhs.dtype], guess is not None)
    leaves, structure = jax.tree.flatten(task)
    return _keeping(leaves, routine=routine, structure=structure, depth=0, results=types_of(rhs))


def factor(system: System) -> Factors | None:
    """Factors with which solves are quick and right to rounding, or None if they are no gain."""
    num_states = system.kernel.shape[0]
    is_factorable = system.kernel.is_dense or num_states <= FACTORABLE
    if not is_factorable or num_states <= TINY or default_float() != np.float64:
        return None
    return in_float64(_exact_factors, system, chunk=factoring_chunk(num_states))


def _exact_factors(system: System) -> Factors:
    return exact_factors(Equation.of(system, jnp.zeros(system.kernel.shape[0]), 0.0))


class _Solve(Options):
    def __call__(self, batch: Batch, *, on_cpu: bool, may_call_host: bool) -> Solved:
        if (known := batch.tree.factors.arrays) is not None:
            batch = replace(batch, tree=batch.tree._replace(factors=KeepDtype(known.restored())))
        solutions, factors = solve_batch(batch, self, on_cpu)
        return Solved(solutions, factors and self.for_caller(factors))

    def for_caller(self, factors: Factors) -> Factors:
        is_float32 = self.tolerance == TOLERANCE[np.dtype(np.float32)]
        return factors.in_float32() if is_float32 else factors

    def factor_types(self, num_states: int) -> Factors:
        with jax.enable_x64():
            return jax.eval_shape(lambda: self.for_caller(Factors.blank(num_states)))


def _has_room(sizes: tuple[int, ...], num_states: int) -> bool:
    return math.prod(sizes) * num_states**2 <= _MOST_KEPT


def _keeping(
    leaves: list[Array], *, routine: _Solve, results: tuple, **params: Any
) -> tuple[Array, Factors | None]:
    """Apply the primitive, and ask for its factors unless it has some or they are not worth it."""
    task, sizes = params["structure"].unflatten(leaves), Batch.of(leaves, params["depth"]).sizes
    num_states, types = task.rhs.shape[-1], None
    is_factored = num_states > TINY and (
        task.system.kernel.is_dense or num_states < WORTH_ITERATING
    )
    if is_factored and task.factors.arrays is None and _has_room(sizes, num_states):
        routine, types = replace(routine, keeps_factors=True), routine.factor_types(num_states)
    results = results[:1] + types_of(types)
    solution, *kept = _solve_p.bind(*leaves, routine=routine, results=results, **params)
    return solution, jax.tree.unflatten(jax.tree.structure(types), kept)


def _solution_only(params: dict[str, Any], **options: bool) -> dict[str, Any]:
    routine = replace(params["routine"], keeps_factors=False, **options)
    return params | {"routine": routine, "results": params["results"][:1]}


def _batch(leaves: list[Array], axes: list, *, depth: int, **params: Any) -> tuple[list, list]:
    """A large batch keeps no factors, and gives one blank for all its members instead."""
    leaves = with_batch_axis(leaves, axes)
    sizes, num_states = Batch.of(leaves, depth + 1).sizes, leaves[0].shape[-1]
    blank = []
    if params["routine"].keeps_factors and not _has_room(sizes, num_states):
        blank = [jnp.zeros(sizes[1:] + shape, dtype) for shape, dtype in params["results"][1:]]
        params = _solution_only(params)
    results = _solve_p.bind(*leaves, depth=depth + 1, **params)
    return [*results, *blank], [0] * len(results) + [None] * len(blank)


def _jvp(primals: list[Array], tangents: list[Any], **params: Any) -> tuple[list, list]:
    """x = b + γPx gives dx = (I − γP)⁻¹ (db + d(γP) x): one more solve, however x was found."""
    solution, factors = _keeping(primals, **params)
    structure, depth = params["structure"], params["depth"]

    def step(member: tuple[Task, PerState]) -> PerState:
        task, x = member
        policy, legal = task.system.policy, task.system.legal
        if legal is not None and is_float(policy):
            policy = jnp.where(legal, policy, stop_gradient(policy))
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
    results = [solution, *jax.tree.leaves(factors if params["routine"].keeps_factors else None)]
    zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    if not terms:
        return results, zeros
    task = structure.unflatten([sum(terms[1:], terms[0]), *primals[1:]])
    task = task if factors is None else task._replace(factors=KeepDtype(factors))
    leaves, with_factors = jax.tree.flatten(task)
    params = _solution_only(params, may_cancel=True) | {"structure": with_factors}
    [tangent] = _solve_p.bind(*leaves, **params)
    return results, [tangent, *zeros[1:]]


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


_solve_p = float64_primitive("markov_solve", _batch)
ad.primitive_jvps[_solve_p] = _jvp
ad.primitive_transposes[_solve_p] = _transpose
