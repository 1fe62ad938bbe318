"""The one linear solve, and its derivative."""

import math
from dataclasses import replace
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, partial_eval
from jax.lax import stop_gradient
from jaxtyping import Array

from jaxmdp._src.kernels import Kernel
from jaxmdp._src.linear import tuning
from jaxmdp._src.linear.dispatch import solve_batch
from jaxmdp._src.linear.factors import Factors, factoring_chunk
from jaxmdp._src.linear.group import Options, Task
from jaxmdp._src.linear.solvers.sparse_lu import HostFactors, suits_host
from jaxmdp._src.linear.system import Equation, System
from jaxmdp._src.support.arrays import default_float, is_float
from jaxmdp._src.support.batch import Batch
from jaxmdp._src.support.bits import from_bits, to_bits
from jaxmdp._src.support.derivatives import is_zero, sparse_jvp, undifferentiable_at
from jaxmdp._src.support.float64 import (
    bind,
    float64_primitive,
    in_float64,
    types_of,
    with_batch_axis,
)
from jaxmdp._src.support.platform import Platform
from jaxmdp._src.support.types import PerState, Scalar

type AnyFactors = Factors | HostFactors


def solve(
    system: System,
    rhs: PerState,
    *,
    transpose: bool = False,
    slack: Scalar | float = 0.0,
    guess: PerState | None = None,
    factors: AnyFactors | None = None,
    may_cancel: bool = True,
    is_direct: bool = False,
) -> PerState:
    """x = (I − γP)⁻¹ rhs, or (I − γPᵀ)⁻¹ rhs, and NaN unless each entry could be certified.

    Args:
        slack: if positive, any x will do whose residual has this norm, or that is right in norm.
        guess: where an iteration starts.
        factors: those of the same system, which may save time.
        may_cancel: if false, x is also NaN if it is lost in the rounding of terms of both signs.
        is_direct: use a dense LU, whatever the plan would have been.
    """
    chex.assert_shape(rhs, system.kernel.shape[:1])
    task = Task(rhs, jnp.asarray(slack, rhs.dtype), system, stop_gradient(guess), factors)
    is_warm = guess is not None or not isinstance(slack, float)
    return bind(_solve_p, _Solve(transpose, rhs.dtype, is_direct, is_warm, may_cancel), task, rhs)


def solve_and_keep(
    system: System,
    rhs: PerState,
    *,
    slack: Scalar | None = None,
    guess: PerState | None = None,
    factors: HostFactors | None = None,
    **options: Any,
) -> tuple[PerState, Any]:
    """`solve`, and whatever factors it came to need. They cost nothing if they go unused."""
    is_warm = guess is not None or slack is not None
    slack = jnp.asarray(0 if slack is None else slack, rhs.dtype)
    routine = _Solve(dtype=rhs.dtype, is_warm=is_warm, keeps=factors and HostFactors, **options)
    leaves, structure = jax.tree.flatten(Task(rhs, slack, system, stop_gradient(guess), factors))
    return _keeping(leaves, routine=routine, structure=structure, depth=0, results=types_of(rhs))


def factor(system: System) -> AnyFactors | None:
    """Factors for many solves of a long-lived chain, or None if they would be no gain."""
    kernel, size = system.kernel, system.kernel.shape[0]
    if size <= tuning.TINY or default_float() != np.float64:
        return None
    if kernel.has_entries and size > tuning.DENSE_WORKSPACE_STATES:
        return solve_and_keep(system, jnp.ones(size))[1]
    if kernel.is_dense or size <= tuning.DENSE_WORKSPACE_STATES:
        return in_float64(_exact_factors, system, chunk=factoring_chunk(size))
    return None


def _exact_factors(system: System) -> Factors:
    equation = Equation.of(system, jnp.zeros(system.kernel.shape[0]))
    return Factors.without_subtraction(*equation.moves_and_leaks())


@jax.tree_util.register_static
class _Solve(Options):
    def __call__(self, batch: Batch, platform: Platform) -> tuple:
        batch = replace(batch, tree=batch.tree._replace(factors=from_bits(batch.tree.factors)))
        solutions, _, factors = solve_batch(batch, self, platform)
        return solutions, self.for_caller(factors)

    def for_caller(self, factors: AnyFactors | None) -> AnyFactors | None:
        return to_bits(factors) if self.dtype == np.float32 else factors


def _factors_to_keep(kernel: Kernel, sizes: tuple[int, ...]) -> Any:
    """Their class, or None. Room for dense ones must be cleared even if backups suffice."""
    num_states = kernel.shape[0]
    if suits_host(kernel):
        return HostFactors
    is_factored = kernel.is_dense or num_states < tuning.ITERATE_FROM
    has_room = math.prod(sizes) * num_states**2 <= tuning.KEPT_FACTOR_ENTRIES
    return Factors if is_factored and has_room else None


def _keeping(
    leaves: list[Array], *, routine: _Solve, results: tuple, **params: Any
) -> tuple[Array, AnyFactors | None]:
    """Apply the primitive, and ask for its factors unless it has some or they are not worth it."""
    task, sizes = params["structure"].unflatten(leaves), Batch.of(leaves, params["depth"]).sizes
    kernel, types = task.system.kernel, None
    if (task.factors is None or routine.keeps) and (kind := _factors_to_keep(kernel, sizes)):
        routine = replace(routine, keeps=kind)
        with jax.enable_x64():
            types = jax.eval_shape(lambda: routine.for_caller(kind.blank(kernel.shape[0])))
    results = results[:1] + types_of(types)
    solution, *kept = _solve_p.bind(*leaves, routine=routine, results=results, **params)
    return solution, jax.tree.unflatten(jax.tree.structure(types), kept)


def _solution_only(params: dict[str, Any], **options: bool) -> dict[str, Any]:
    routine = replace(params["routine"], keeps=None, **options)
    return params | {"routine": routine, "results": params["results"][:1]}


def _batch(leaves: list[Array], axes: list, *, depth: int, **params: Any) -> tuple[list, list]:
    """A large batch keeps no factors, and gives one blank for all its members instead."""
    leaves = with_batch_axis(leaves, axes)
    sizes, task = Batch.of(leaves, depth + 1).sizes, params["structure"].unflatten(leaves)
    blank = []
    if params["routine"].keeps and not _factors_to_keep(task.system.kernel, sizes):
        blank = [jnp.zeros(sizes[1:] + shape, dtype) for shape, dtype in params["results"][1:]]
        params = _solution_only(params)
    results = _solve_p.bind(*leaves, depth=depth + 1, **params)
    return [*results, *blank], [0] * len(results) + [None] * len(blank)


def _without_unused(used: list[bool], _: list[bool], equation: Any) -> tuple[list[bool], Any]:
    if any(used) and not any(used[1:]):
        params = _solution_only(equation.params)
        equation = equation.replace(params=params, outvars=equation.outvars[:1])
    return [any(used)] * len(equation.invars), equation if any(used) else None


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
    results = [solution, *jax.tree.leaves(factors if params["routine"].keeps else None)]
    zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    if not terms:
        return results, zeros
    task = structure.unflatten([sum(terms[1:], terms[0]), *primals[1:]])
    task = task if factors is None else task._replace(factors=factors)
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
partial_eval.dce_rules[_solve_p] = _without_unused
