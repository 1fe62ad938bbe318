"""Values, action values and advantages of a policy."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array

from jaxmdp._src.bellman.problem import Problem, average
from jaxmdp._src.evaluate.backups import lookahead
from jaxmdp._src.evaluate.horizon import finite_action_values, finite_values
from jaxmdp._src.linear import System, solve
from jaxmdp._src.linear.bounds import advantages_of
from jaxmdp._src.model import MDP, Model
from jaxmdp._src.model.process import split_over
from jaxmdp._src.support.arrays import matmul
from jaxmdp._src.support.checks import poison
from jaxmdp._src.support.derivatives import with_derivative
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.float64 import in_float64
from jaxmdp._src.support.types import Input, PerAction, PerState, Scalar


def values(
    model: Model,
    gamma: Input,
    policy: Input = None,
    *,
    horizon: int | None = None,
    mesh: Mesh | None = None,
) -> PerState:
    """V = r + γPV: the expected return from each state. An MRP takes no policy.

    With a `horizon` only that many rewards count, and the policy may have time as its first axis.
    A `mesh` splits the states over its devices.

    >>> import jaxmdp as jm
    >>> jm.values(jm.MRP([[0.75, 0.25], [0.25, 0.75]], [1, 3]), 0.5).round(3)
    Array([2.667, 5.333], dtype=float32)
    """
    problem = Problem.read(model, gamma, policy, horizon)
    split = problem if mesh is None else replace(problem, model=split_over(problem.model, mesh))
    return problem.verified(_values(split))


def expected_return(
    model: Model, gamma: Input, policy: Input = None, *, horizon: int | None = None
) -> Scalar:
    """J = initial · V. Its gradient in the policy is ρ(s) Q(s, a) / (1 − γ)."""
    problem = Problem.read(model, gamma, policy, horizon)
    return problem.verified(_expected_return(problem))


def action_values(
    mdp: MDP, gamma: Input, policy: Input, *, horizon: int | None = None
) -> PerAction:
    """Q = r + γPV, and −inf for a masked action. With a `horizon`, that of the first decision."""
    problem = Problem.read(mdp, gamma, policy, horizon, needs_actions=True)
    return problem.verified(_action_values(problem))


def advantages(mdp: MDP, gamma: Input, policy: Input, *, horizon: int | None = None) -> PerAction:
    """A = Q − V, and 0 for a masked action. It stays accurate when V is far larger than A."""
    problem = Problem.read(mdp, gamma, policy, horizon, needs_actions=True)
    return problem.verified(_advantages(problem))


@entry_point
def _values(problem: Problem) -> PerState:
    return problem.prepare().values() if problem.horizon is None else finite_values(problem)


@entry_point
def _expected_return(problem: Problem) -> Scalar:
    return matmul(problem.model.initial, _values(problem))


@entry_point
def _action_values(problem: Problem) -> PerAction:
    evaluator = problem.prepare()
    if problem.horizon is None:
        table = lookahead(problem.model, evaluator.discount, evaluator.values())
    else:
        table = finite_action_values(problem)[0]
    return _fill_masked(problem.model, evaluator.finish(table), -jnp.inf)


@entry_point
def _advantages(problem: Problem) -> PerAction:
    evaluator, model = problem.prepare(), problem.model
    if problem.horizon is not None:
        return _fill_masked(model, evaluator.finish(finite_action_values(problem)[1]), 0)
    state_values = evaluator.values()
    formula = lookahead(model, evaluator.discount, state_values) - state_values[:, None]
    precise = in_float64(_precise_advantages, evaluator.system, model.parts.rewards)
    table = jnp.where(model.terminal[:, None], 0, with_derivative(precise, formula))
    return _fill_masked(model, evaluator.finish(table, ~evaluator.pays_for_ever.any()), 0)


def _precise_advantages(system: System, rewards: PerAction) -> PerAction:
    def corrected(table: PerAction) -> PerAction:
        return advantages_of(
            system.kernel, table, system.discount, solve(system, average(system.policy, table))
        )

    # Advantages are unchanged by taking them as rewards, and the second pass has small values.
    return jax.lax.fori_loop(
        0, 1 + (system.discount.complement < 1e-3), lambda _, table: corrected(table), rewards
    )


def _fill_masked(model: Model, table: PerAction, filler: float) -> Array:
    return poison(jnp.where(model.action_mask, table, filler), ~jnp.isnan(table).any())
