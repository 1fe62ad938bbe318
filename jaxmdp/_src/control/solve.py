"""Optimal values and policies."""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from jaxmdp._src.bellman.operator import Chooser
from jaxmdp._src.bellman.problem import never_ends, numerical_failure
from jaxmdp._src.bellman.stopping import Stopping, is_proven, read_positive
from jaxmdp._src.bellman.undiscounted import profitable_loops
from jaxmdp._src.control.implicit import differentiable
from jaxmdp._src.control.induction import backward_induction
from jaxmdp._src.control.optimality import certify
from jaxmdp._src.control.search import METHODS, Control, Progress, first_policy, search
from jaxmdp._src.control.solution import Solution, policy_tables
from jaxmdp._src.kernels import Kernel
from jaxmdp._src.linear import Discount
from jaxmdp._src.linear.factors import factoring_chunk
from jaxmdp._src.linear.tuning import ITERATE_FROM
from jaxmdp._src.model import MDP, Model, read_gamma
from jaxmdp._src.model.process import check_model, in_default_float, split_over
from jaxmdp._src.support.arrays import default_float, is_staged, is_traced
from jaxmdp._src.support.batch import any_in_batch
from jaxmdp._src.support.checks import (
    MOST_STEPS,
    ConvergenceError,
    check_choice,
    check_count,
    check_fits,
    has_failed,
    poison,
)
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.float64 import in_float64
from jaxmdp._src.support.staging import progress_bar
from jaxmdp._src.support.types import (
    ActionMask,
    Count,
    Flag,
    Input,
    PerAction,
    PerState,
    Policy,
    Scalar,
    StateMask,
    pytree,
    static,
)

_STAGE_WORK = 2**30
"""An eager search returns to Python after about this many transitions' worth of backups."""
_BACKUPS_PER_SOLVE = 8
_CHUNK_ENTRIES = 2**15


def solve(
    mdp: MDP,
    gamma: Input,
    *,
    method: str = "auto",
    temperature: Input = None,
    horizon: int | None = None,
    tol: Input = None,
    max_steps: Input = None,
    mesh: Mesh | None = None,
) -> Solution:
    """V*(s) = max_a (r(s, a) + γ Σ_s' P(s' | s, a) V*(s')), with Q* and an optimal policy.

    Args:
        method: "value_iteration", "policy_iteration", or "auto", which is policy iteration that
            evaluates only roughly while the policy is changing.
        temperature: τ > 0 makes the max a soft one, τ log Σ_a exp(Q(s, a) / τ).
        horizon: the number of decisions, solved by backward induction whatever the method.
        tol: the largest true error allowed in the values.
        max_steps: if these run out, the last iterate comes back with `converged` false.
        mesh: devices over which to split the states.

    >>> import jaxmdp as jm
    >>> solution = jm.solve(jm.MDP([[[1, 0], [0, 1]]] * 2, [[1, 2], [0, 3]]), 0.5)
    >>> solution.values.tolist(), solution.actions.tolist()
    ([5.0, 6.0], [1, 1])
    """
    check_model(mdp, needs_actions=True)
    check_choice(method, "method", METHODS)
    if horizon is not None:
        horizon = check_count(horizon, "horizon", 0, MOST_STEPS)
        check_fits(
            "The tables of a solution", (4, horizon, *mdp.kernel.shape), 8, "Use a shorter horizon."
        )
        if max_steps is not None:
            raise ValueError(
                "max_steps does not apply with a horizon, which sets the steps itself."
            )
    if temperature is not None:
        temperature = read_positive(temperature, "temperature")
    stopping = Stopping.read(tol, max_steps)
    request = _Request(
        split_over(in_default_float(mdp), mesh),
        read_gamma(gamma),
        temperature,
        stopping,
        method,
        horizon,
    )

    solution, stage = (
        _solve(request, None, None)
        if is_traced(request) or is_staged() or horizon is not None
        else _solve_in_stages(request)
    )
    if not is_traced(request) and has_failed(solution.error_bound):
        if stage.endless_state >= 0 and mdp.is_valid:
            raise never_ends(mdp, int(stage.endless_state), "the best total reward has")
        refusal = stopping.failure(stage.bound, stage.steps, request.control().step_limit)
        if temperature is not None and request.discount.complement == 0 and mdp.is_valid:
            refusal = refusal or ConvergenceError(
                "At gamma = 1 the soft values keep growing: some loop earns at least as much "
                "entropy as it costs. Use gamma < 1 or a lower temperature, or mark where "
                "episodes end as terminal."
            )
        raise refusal or numerical_failure(mdp)
    return solution


@pytree
class _Request:
    model: Model
    discount: Discount
    temperature: Scalar | None
    stopping: Stopping
    method: str = static()
    horizon: int | None = static()

    @property
    def is_valid(self) -> Flag:
        is_warm = True if self.temperature is None else self.temperature > 0
        return self.model.is_valid & self.discount.is_valid & self.stopping.is_valid & is_warm

    def control(self) -> Control:
        model = self.model
        temperature = poison(self.temperature, self.is_valid)
        chooser, discount = Chooser.of(model, temperature), self.discount.checked()
        return Control(
            model.kernel, model.parts.rewards, discount, chooser, self.stopping, self.method
        )


class _Stage(NamedTuple):
    """Where a search stands: enough to go on from, or to say why it failed."""

    values: PerState
    remainder: PerState
    """What rounding `values` to the caller's float took from them."""
    policy: Policy
    steps: Count
    endless_state: Count
    bound: Scalar
    is_over: Flag

    @classmethod
    def first(cls, request: _Request) -> "_Stage":
        dtype, shape = default_float(), request.model.kernel.shape
        zeros = np.zeros(shape[0], dtype)
        policy = (
            np.zeros(shape[0], np.int32) if request.temperature is None else np.zeros(shape, dtype)
        )
        return cls(zeros, zeros, policy, np.int32(0), np.int32(-1), dtype.type(0), np.False_)  # type: ignore[arg-type]


def _solve_in_stages(request: _Request) -> tuple[Solution, _Stage]:
    """Return to Python now and then, to show progress and to let an interrupt through."""
    work = max(request.model.kernel.size, 2**10) * (
        1 if request.method == "value_iteration" else _BACKUPS_PER_SOLVE
    )
    budget = max(4, _STAGE_WORK // work)
    hasty = replace(request, stopping=replace(request.stopping, is_final=False))
    solution, stage = _solve(hasty, _Stage.first(request), budget)
    if not stage.is_over:
        with progress_bar("solve", at_once=True) as bar:
            while not stage.is_over:
                bar.set_postfix_str(f"error bound {float(stage.bound):.2g}", refresh=False)
                bar.update(int(stage.steps) - bar.n)
                del solution
                solution, stage = _solve(hasty, stage, budget)
    if request.stopping.tol is not None and has_failed(solution.error_bound):
        return _solve(request, stage, None)
    return solution, stage


@entry_point
def _solve(
    request: _Request, start: _Stage | None, budget: Count | None
) -> tuple[Solution, _Stage]:
    control = request.control()
    if request.horizon is not None:
        solution = backward_induction(control, request.horizon)
        usable = solution.converged
        stage = _Stage(None, None, None, jnp.int32(0), jnp.int32(-1), solution.error_bound, usable)  # type: ignore[arg-type]
    else:
        chunk = max(_CHUNK_ENTRIES // control.kernel.size, _fewest_together(control.kernel))
        stage, advantages, optimal, converged, usable = in_float64(
            _search, control, start, budget, chunk=chunk
        )
        actions = (
            stage.policy
            if request.temperature is None
            else stage.policy.argmax(axis=1).astype(jnp.int32)
        )
        values, advantages = differentiable((stage.values, advantages), actions, control)
        policy, log_policy = policy_tables(control.chooser, advantages, actions)
        action_values = control.chooser.masked(values[:, None] + advantages)
        solution = Solution(
            values,
            action_values,
            policy,
            actions,
            optimal,
            log_policy,
            stage.bound,
            converged,
            stage.steps,
        )
    usable &= request.is_valid & jnp.isfinite(solution.values).all()
    return poison(solution, usable)._replace(steps=solution.steps), lax.stop_gradient(stage)


def _fewest_together(kernel: Kernel) -> int:
    """Searches that factor at every step go in small teams, to fill the cores."""
    num_states = kernel.shape[0]
    return min(8, factoring_chunk(num_states)) if num_states < ITERATE_FROM else 1


def _search(
    control: Control, start: _Stage | None, budget: Count | None
) -> tuple[_Stage, PerAction, ActionMask, Flag, Flag]:
    values, policy, steps = jnp.zeros(control.kernel.shape[0]), first_policy(control), jnp.int32(0)
    if start is not None:
        values, steps = start.values + start.remainder, start.steps
        policy = jnp.where(steps > 0, start.policy, policy)
    limit = control.stopping.limit(control.step_limit)
    until = (
        limit if budget is None else steps + jnp.minimum(limit - steps, budget.astype(jnp.int32))
    )
    progress = search(control, values, policy, steps, until)
    bound, optimal = certify(control, progress)
    converged, usable = control.stopping.verdict(bound, progress.settled, progress.steps)
    usable &= ~progress.settled | is_proven(
        bound, control.discount, progress.values, control.rewards
    )
    progress = progress._replace(endless_state=_endless_state(control, progress, optimal, bound))

    is_over = (
        progress.settled
        | (progress.steps < until)
        | (progress.steps >= limit)
        | (progress.endless_state >= 0)
    )
    remainder = progress.values - progress.values.astype(control.stopping.dtype).astype(float)
    stage = _Stage(
        progress.values,
        remainder,
        progress.policy,
        progress.steps,
        progress.endless_state,
        bound,
        is_over,
    )
    advantages = jnp.where(control.chooser.terminal[:, None], 0, progress.advantages)
    return stage, advantages, optimal, converged, usable & (progress.endless_state < 0)


def _endless_state(control: Control, progress: Progress, tied: ActionMask, bound: Scalar) -> Count:
    """At γ = 1, a loop that the search overlooked: one that ties, or that its last step chose."""
    if not control.discount.near_one:
        return progress.endless_state
    chooser, policy = control.chooser, progress.policy

    def find_loops() -> StateMask:
        if chooser.temperature is not None:
            return control.system(policy).excluded & (chooser.earned(control.rewards, policy) != 0)
        in_debt = progress.values < -bound
        return profitable_loops(control.kernel, control.rewards, chooser.legal, tied, in_debt)

    is_due = control.discount.is_one & progress.settled
    loops = lax.cond(any_in_batch(is_due), find_loops, lambda: jnp.zeros_like(chooser.terminal))
    return jnp.where(is_due & loops.any(), loops.argmax().astype(jnp.int32), progress.endless_state)
