"""Policy evaluation by a method of the caller's choice, with a bound on the true error."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmdp._src.bellman.problem import Problem, average
from jaxmdp._src.bellman.stopping import MOST_BACKUPS, Stopping, is_proven
from jaxmdp._src.evaluate.certificate import error_bound, longest_lifetime
from jaxmdp._src.linear import System, solve, solve_and_keep
from jaxmdp._src.linear.accuracy import ROUNDING, TOLERANCE
from jaxmdp._src.linear.factors import factoring_chunk
from jaxmdp._src.linear.preconditioner import Preconditioner
from jaxmdp._src.linear.solvers import bicgstab
from jaxmdp._src.linear.system import Equation
from jaxmdp._src.model import Model
from jaxmdp._src.support.arrays import is_integer, max_norm
from jaxmdp._src.support.batch import any_in_batch
from jaxmdp._src.support.checks import (
    MOST_STEPS,
    check_choice,
    check_count,
    check_fits,
    has_failed,
    poison,
)
from jaxmdp._src.support.derivatives import with_derivative
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.float64 import in_float64
from jaxmdp._src.support.summary import result
from jaxmdp._src.support.types import (
    Count,
    Flag,
    Input,
    PerAction,
    PerState,
    Scalar,
    StateMask,
    pytree,
    static,
)

_STEP_LIMITS = {"auto": 3, "direct": 3, "iterative": MOST_BACKUPS, "krylov": 40}


@result(values="S", history=None)
class Evaluation(NamedTuple):
    values: PerState
    error_bound: Scalar
    """Never below max|values − V|."""
    converged: Flag
    steps: Count
    history: Float[Array, "history"]
    """The largest change in any value at each of the first steps, and NaN for steps not taken."""


def evaluate(
    model: Model,
    gamma: Input,
    policy: Input = None,
    *,
    method: str = "auto",
    tol: Input = None,
    max_steps: Input = None,
    history: int = 0,
) -> Evaluation:
    """Solve V = r + γPV, and say how far the answer can be from the truth.

    Args:
        method: what one step is. "auto" is the solve that `values` uses, "direct" a dense LU solve,
            "iterative" one plain backup from zero, and "krylov" a round of BiCGSTAB, each twice as
            long as the last.
        tol: the largest true error allowed. By default 1e-9 of max|V| in float64 and 1e-6 in
            float32, or as close as rounding permits.
        max_steps: if these run out, the last iterate comes back with `converged` false.
        history: for how many steps to record the change.

    Whatever the method, the derivatives of `values` are those of the exact solution.

    >>> import jaxmdp as jm
    >>> result = jm.evaluate(jm.MRP([[1.0]], [1]), 0.5, method="iterative", history=3)
    >>> result.history.tolist(), bool(result.converged)
    ([1.0, 0.5, 0.25], True)
    """
    check_choice(method, "method", _STEP_LIMITS)
    problem = Problem.read(model, gamma, policy)
    if method == "direct" and not model.kernel.is_dense:
        check_fits(
            "A dense matrix", (3, model.num_states, model.num_states), 8, 'Use method="auto".'
        )
    stopping = Stopping.read(tol, max_steps)
    result, best_bound = _evaluate(
        problem, stopping, _Settings(method, check_count(history, "history", 0, MOST_STEPS))
    )
    if has_failed(result.values):
        raise stopping.failure(best_bound, result.steps, _STEP_LIMITS[method]) or problem.failure()
    return result


@pytree
class _Settings:
    method: str = static()
    history: int = static()


@entry_point
def _evaluate(
    problem: Problem, stopping: Stopping, settings: _Settings
) -> tuple[Evaluation, Scalar]:
    evaluator, model = problem.prepare(), problem.model
    arguments = evaluator.system, model.parts.rewards, model.terminal, stopping, settings
    chunk = factoring_chunk(model.num_states) if settings.method == "direct" else None
    result, usable = in_float64(_run, *arguments, chunk=chunk)
    usable &= evaluator.valid & stopping.is_valid & jnp.isfinite(result.values).all()
    values = with_derivative(result.values, evaluator.values())
    checked = poison(result._replace(values=values), usable)
    return checked._replace(steps=result.steps), result.error_bound


class _State(NamedTuple):
    values: PerState
    residual: PerState
    ceiling: Scalar
    """What the residual would be at most without rounding, which can keep it from falling."""
    steps: Count
    history: Float[Array, "history"]


def _run(
    system: System, rewards: PerAction, terminal: StateMask, stopping: Stopping, settings: _Settings
) -> tuple[Evaluation, Flag]:
    method, discount = settings.method, system.discount
    policy = system.policy
    if not is_integer(policy):
        policy /= average(policy, jnp.ones_like(rewards))[:, None]
    state_rewards, reward_sizes = average(policy, rewards), average(policy, jnp.abs(rewards))
    system = System(*system.kernel.collapsed(policy), discount, system.recurrent, None)
    equation = Equation.of(system, state_rewards)
    is_finite = ~(system.excluded & (state_rewards != 0)).any()
    if method == "iterative":
        equation = replace(equation, excluded=None, rhs=state_rewards)
    lifetime = jnp.where(is_finite, longest_lifetime(system), jnp.inf)
    correction = _corrector(method, system, equation, stopping.may_need_tight_bound(discount))
    limit = stopping.limit(_STEP_LIMITS[method])
    # Only backups mean anything for a chain that never ends, and only as many as were asked for.
    may_start = is_finite | (method == "iterative" and stopping.max_steps is not None)

    def advance(state: _State, change: PerState) -> _State:
        values = jnp.where(terminal, 0, state.values + change)
        residual = equation.residual(values)
        if method == "iterative":
            ceiling = jnp.minimum(discount.gamma * state.ceiling, max_norm(residual))
        elif method == "krylov":
            # Near γ = 1 a residual at its floor can hide an error, which the next change reveals.
            ceiling = jnp.maximum(
                max_norm(residual), max_norm(change) * ROUNDING / TOLERANCE[equation.dtype]
            )
        else:
            ceiling = jnp.where(state.steps >= 1, 0, max_norm(residual))
        history = (
            state.history.at[state.steps].set(max_norm(change), mode="drop")
            if settings.history
            else state.history
        )
        return _State(values, residual, ceiling, state.steps + 1, history)

    def has_settled(state: _State) -> Flag:
        size = max_norm(state.values)
        is_close = lifetime * max_norm(state.residual) <= stopping.target(size) / 2
        return is_finite & (is_close | (state.ceiling <= ROUNDING * size))

    def unfinished(state: _State) -> Flag:
        return may_start & ~has_settled(state) & (state.steps < limit) & jnp.isfinite(state.ceiling)

    def step(carry: tuple[_State, Any]) -> tuple[_State, Any]:
        state = carry[0]
        change, factors = correction(state.residual, state.steps)
        # Left to `vmap`, holding members still would give each a copy of the factors.
        choose = partial(jnp.where, unfinished(state))
        return jax.tree.map(choose, advance(state, change), state), factors

    no_history = jnp.full(settings.history, jnp.nan)
    start = _State(
        jnp.zeros_like(state_rewards),
        equation.rhs,
        max_norm(equation.rhs),
        jnp.int32(0),
        no_history,
    )
    no_factors = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, (start, None))[1])
    end, factors = lax.while_loop(
        lambda carry: any_in_batch(unfinished(carry[0])), step, (start, no_factors)
    )
    settled = has_settled(end)
    bound = error_bound(
        system, equation, factors, reward_sizes, end.values, lifetime, stopping, settled
    )
    converged, usable = stopping.verdict(bound, settled, end.steps)
    usable &= ~settled | is_proven(bound, discount, end.values, rewards)
    return Evaluation(end.values, bound, converged, end.steps, end.history), usable & may_start


def _corrector(
    method: str, system: System, equation: Equation, keeps_factors: bool
) -> Callable[[PerState, Count], tuple[PerState, Any]]:
    def correct(residual: PerState, steps: Count) -> tuple[PerState, Any]:
        if method == "iterative":
            return residual, None
        if method == "direct":
            return solve(system, residual, is_direct=True), None
        if method == "krylov":
            inverse, budget = (
                Preconditioner.of(equation, on_cpu=False),
                64 << jnp.minimum(steps, 16),
            )
            return bicgstab.correct(inverse, residual, 1e-12 * max_norm(residual), budget)[0], None
        if keeps_factors:
            return solve_and_keep(system, residual, transpose=False, guess=None)
        return solve(system, residual), None

    return correct
