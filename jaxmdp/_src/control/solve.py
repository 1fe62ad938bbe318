"""Optimal values and policies."""

from dataclasses import replace
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh

from jaxmdp._src.bellman.problem import (
    TO_BE_FOUND,
    Problem,
    never_ends,
    no_survivor,
    numerical_failure,
)
from jaxmdp._src.bellman.stopping import Stopping
from jaxmdp._src.control import search_tuning as tuning
from jaxmdp._src.control.implicit import differentiable
from jaxmdp._src.control.induction import backward_induction
from jaxmdp._src.control.optimum import Checkpoint, Job, Status, step_limit
from jaxmdp._src.control.route import optimum_of
from jaxmdp._src.control.solution import Solution, tables_of
from jaxmdp._src.model import MDP
from jaxmdp._src.model.policy import even_over
from jaxmdp._src.model.process import split_over
from jaxmdp._src.support.arrays import is_traced
from jaxmdp._src.support.checks import (
    ConvergenceError,
    check_choice,
    check_fits,
    has_failed,
    poison,
)
from jaxmdp._src.support.derivatives import undifferentiable_at
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.reductions import all_of
from jaxmdp._src.support.staging import in_stages, is_eager
from jaxmdp._src.support.subnormal import at_least_subnormal
from jaxmdp._src.support.types import Count, Input

_METHODS = "auto", "value_iteration", "policy_iteration"


def solve(
    mdp: MDP,
    gamma: Input,
    *,
    method: str = "auto",
    temperature: Input = None,
    horizon: int | None = None,
    final_values: Input = None,
    tol: Input = None,
    max_steps: Input = None,
    mesh: Mesh | None = None,
) -> Solution:
    """V*(s) = max_a (r(s, a) + γ Σ_s' P(s' | s, a) V*(s')), with Q* and an optimal policy.

    Derivatives come from this equation by the envelope theorem, at the cost of one linear solve.

    Args:
        mdp: the model.
        gamma: the discount factor, from 0 to 1.
        method: "value_iteration", "policy_iteration" (Howard, 1960), or "auto", which is policy
            iteration that evaluates only roughly while the policy is changing. Each ends with
            exact evaluations where γ = 1, or where some values are far smaller than others.
        temperature: τ > 0 makes the max a soft one, τ log Σ_a exp(Q(s, a) / τ).
        horizon: the number of decisions, solved by backward induction whatever the method.
        final_values: (S,), what each state is worth after the last decision.
        tol: the largest absolute error allowed in the values. By default each value is accurate
            on its own scale.
        max_steps: if these run out, the last iterate comes back with `converged` false, and its
            derivatives are NaN.
        mesh: devices over which to split the states.

    Returns:
        A `Solution`.

    Raises:
        ValueError: if an argument is out of range.
        ConvergenceError: if the best total rises without bound or has no limit, if no state has
            a finite value, or if `tol` is finer than rounding allows.

    Example:
        >>> import jaxmdp as jm
        >>> solution = jm.solve(jm.MDP([[[1, 0], [0, 1]]] * 2, [[1, 2], [0, 3]]), 0.5)
        >>> solution.values.tolist(), solution.actions.tolist()
        ([5.0, 6.0], [1, 1])
    """
    check_choice(method, "method", _METHODS)
    problem = Problem.read(mdp, gamma, TO_BE_FOUND, horizon, temperature, final_values)
    if problem.horizon is not None:
        shape = 4, problem.horizon, *mdp.kernel.shape
        check_fits("The tables of a solution", shape, 8, "Use a shorter horizon.")
        if max_steps is not None:
            raise ValueError(
                "max_steps does not apply with a horizon, which sets the steps itself."
            )
    stopping = Stopping.read(tol, max_steps, method)
    if mesh is not None:
        problem = replace(problem, model=split_over(problem.model, mesh))
    if horizon is None and is_eager(problem, stopping):
        solution, status = _solve_in_stages(problem, stopping)
    else:
        solution, status = _solve(problem, stopping, None, None)
    if not is_traced(problem, stopping) and has_failed(solution.error_bound):
        raise _failure(mdp, problem, stopping, status)
    return solution


def _failure(mdp: MDP, problem: Problem, stopping: Stopping, status: Status) -> ValueError:
    if not mdp.is_valid:
        return numerical_failure(mdp)
    if (underflow := problem.underflow_failure()) is not None:
        return underflow
    if status.endless_state >= 0:
        return never_ends(mdp, int(status.endless_state), "the best total reward has")
    if not status.has_survivor:
        return no_survivor(mdp)
    if refusal := stopping.failure(
        status.bound, status.steps, step_limit(stopping, mdp.num_states)
    ):
        return refusal
    if problem.temperature is not None and problem.discount.complement == 0:
        return ConvergenceError(
            "At gamma = 1 the soft values keep growing: some loop earns at least as much entropy "
            "as it costs. Use gamma < 1 or a lower temperature, or mark where episodes end as "
            "terminal."
        )
    return numerical_failure(mdp)


def _solve_in_stages(problem: Problem, stopping: Stopping) -> tuple[Solution, Status]:
    kernel = problem.model.kernel
    work = max(kernel.size, 2**10)
    work *= 1 if stopping.method == "value_iteration" else tuning.BACKUPS_PER_STEP
    budget = max(4, tuning.STAGE_WORK // work)
    first = Checkpoint.first(kernel.shape, stopping, problem.temperature is not None)

    def advance(state: Any, _: int, count: int) -> Any:
        return _solve(problem, stopping, state[1].checkpoint if state else first, count)

    return in_stages(
        advance,
        cast(Any, ()),
        description="solve",
        first=budget,
        most=budget,
        is_over=lambda state: state[1].is_over,
        status=lambda state: f"error bound {float(state[1].bound):.2g}",
    )


@entry_point(work=Problem.horizon_work)
def _solve(
    problem: Problem, stopping: Stopping, start: Checkpoint | None, budget: Count | None
) -> tuple[Solution, Status]:
    problem = problem.prepare()
    bellman = problem.bellman
    if problem.horizon is not None:
        optimum = backward_induction(problem, stopping)
        tables = jax.vmap(partial(tables_of, bellman))(*optimum[:6])
    else:
        optimum = optimum_of(Job(bellman, problem.dead_ends, stopping, start, budget))
        found = differentiable(optimum[:3], optimum.policy, bellman.confined(optimum.safe))
        found = jax.tree.map(partial(undifferentiable_at, ~optimum.converged), found)
        optimum = optimum._replace(values=found[0], action_values=found[1], advantages=found[2])
        tables = tables_of(bellman, *optimum[:6])
    steps = optimum.status.steps
    usable = (
        optimum.is_usable & problem.valid & stopping.is_valid & all_of(jnp.isfinite(optimum.values))
    )
    solution = Solution(*tables, optimum.status.bound, optimum.converged, steps)  # type: ignore[call-arg]
    usable &= problem.is_exact_at_one(
        lambda: problem.underflow(even_over(bellman.legal)).spares_optimum(
            solution.optimal_actions, solution.values
        )
    )
    solution = poison(solution, usable)._replace(steps=steps)
    if bellman.is_soft and solution.policy.dtype == jnp.float32:
        policy = at_least_subnormal(solution.policy, solution.log_policy > -jnp.inf)
        solution = solution._replace(policy=policy)
    return solution, lax.stop_gradient(optimum.status)
