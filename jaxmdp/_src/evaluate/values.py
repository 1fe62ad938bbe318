"""Values, action values and advantages of a policy."""

from dataclasses import replace

import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh

from jaxmdp._src.bellman.dead_ends import minus_infinity
from jaxmdp._src.bellman.operator import Bellman, average
from jaxmdp._src.bellman.problem import Problem
from jaxmdp._src.evaluate.horizon import first_decision, values_within
from jaxmdp._src.linear import System, solve
from jaxmdp._src.model import MDP, Model
from jaxmdp._src.model.process import split_over
from jaxmdp._src.support.arrays import matmul
from jaxmdp._src.support.checks import poison
from jaxmdp._src.support.derivatives import with_derivative
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.float64 import in_float64
from jaxmdp._src.support.types import Input, PerAction, PerState, Scalar, StateMask

_SECOND_PASS_BELOW = 1e-3
"""With 1 − γ under this, the error of the values is large beside the advantages."""


def values(
    model: Model,
    gamma: Input,
    policy: Input = None,
    *,
    temperature: Input = None,
    horizon: int | None = None,
    final_values: Input = None,
    mesh: Mesh | None = None,
) -> PerState:
    """V = r + γPV: the expected return from each state, with r and P averaged over the policy.

    Args:
        model: an `MRP` or an `MDP`.
        gamma: the discount factor, from 0 to 1.
        policy: probabilities (S, A), a `Softmax` or actions (S,). An MRP takes none.
        temperature: τ > 0 adds τ H(π(· | s)), the policy's entropy, to each step's reward.
        horizon: count only this many rewards. The policy may then have time as its first axis.
        final_values: (S,), what each state is worth at the horizon. Terminal states are worth 0.
        mesh: devices over which to split the states.

    Returns:
        V, of shape (S,). It is −inf in the states that may lead to a dead end.

    Raises:
        ValueError: if an argument is out of range, or the policy takes a masked action.
        ConvergenceError: if a total rises without bound or has no limit, or none is finite.

    Example:
        >>> import jaxmdp as jm
        >>> jm.values(jm.MRP([[0.75, 0.25], [0.25, 0.75]], [1, 3]), 0.5).round(3)
        Array([2.667, 5.333], dtype=float32)
    """
    problem = Problem.read(model, gamma, policy, horizon, temperature, final_values)
    split = problem if mesh is None else replace(problem, model=split_over(problem.model, mesh))
    return problem.verified(_values(split))


def expected_return(
    model: Model,
    gamma: Input,
    policy: Input = None,
    *,
    temperature: Input = None,
    horizon: int | None = None,
    final_values: Input = None,
) -> Scalar:
    """J = initial · V. Its gradient in the policy is ρ(s) Q(s, a) / (1 − γ).

    Args:
        model: an `MRP` or an `MDP`.
        gamma: the discount factor, from 0 to 1.
        policy: probabilities (S, A), a `Softmax` or actions (S,). An MRP takes none.
        temperature: τ > 0 adds τ times the policy's entropy to each step's reward.
        horizon: count only this many rewards. The policy may then have time as its first axis.
        final_values: (S,), what each state is worth at the horizon.

    Returns:
        J, a scalar.

    Raises:
        ValueError: if an argument is out of range, or the policy takes a masked action.
        ConvergenceError: as for `values`.

    Example:
        >>> import jaxmdp as jm
        >>> float(jm.expected_return(jm.MRP([[0, 1], [0, 1]], [1, 3], initial=0), 0.5))
        4.0
    """
    problem = Problem.read(model, gamma, policy, horizon, temperature, final_values)
    return problem.verified(_expected_return(problem))


def action_values(
    mdp: MDP,
    gamma: Input,
    policy: Input,
    *,
    temperature: Input = None,
    horizon: int | None = None,
    final_values: Input = None,
) -> PerAction:
    """Q(s, a) = r(s, a) + γ Σ_s' P(s' | s, a) V(s').

    Args:
        mdp: the model.
        gamma: the discount factor, from 0 to 1.
        policy: probabilities (S, A), a `Softmax` or actions (S,).
        temperature: τ > 0 makes V the entropy-regularised values.
        horizon: count only this many rewards, and give Q of the first decision.
        final_values: (S,), what each state is worth at the horizon.

    Returns:
        Q, of shape (S, A). It is −inf for an action that is masked or risks a dead end.

    Raises:
        ValueError: if an argument is out of range, or the policy takes a masked action.
        ConvergenceError: as for `values`.

    Example:
        >>> import jaxmdp as jm
        >>> jm.action_values(jm.MDP([[[1.0]] * 2], [[1, 3]]), 0.5, [0]).tolist()
        [[2.0, 4.0]]
    """
    problem = Problem.read(
        mdp, gamma, policy, horizon, temperature, final_values, needs_actions=True
    )
    return problem.verified(_action_values(problem))


def advantages(
    mdp: MDP,
    gamma: Input,
    policy: Input,
    *,
    temperature: Input = None,
    horizon: int | None = None,
    final_values: Input = None,
) -> PerAction:
    """A(s, a) = Q(s, a) − V(s). It stays accurate when V is far larger than A.

    Args:
        mdp: the model.
        gamma: the discount factor, from 0 to 1.
        policy: probabilities (S, A), a `Softmax` or actions (S,).
        temperature: τ > 0 makes Q and V the entropy-regularised ones.
        horizon: count only this many rewards, and give A of the first decision.
        final_values: (S,), what each state is worth at the horizon.

    Returns:
        A, of shape (S, A). It is 0 for a masked action, and where Q and V are both −inf.

    Raises:
        ValueError: if an argument is out of range, or the policy takes a masked action.
        ConvergenceError: as for `values`.

    Example:
        >>> import jaxmdp as jm
        >>> jm.advantages(jm.MDP([[[1.0]] * 2], [[1, 3]]), 0.5, [0]).tolist()
        [[0.0, 2.0]]
    """
    problem = Problem.read(
        mdp, gamma, policy, horizon, temperature, final_values, needs_actions=True
    )
    return problem.verified(_advantages(problem))


def _finite_values(problem: Problem) -> tuple[PerState, StateMask | None]:
    if problem.horizon is None:
        return problem.finite_values(), problem.ruin[0]
    return values_within(problem)


@entry_point(work=Problem.horizon_work)
def _values(problem: Problem) -> PerState:
    finite, doomed = _finite_values(problem.prepare())
    return minus_infinity(doomed, finite)


@entry_point(work=Problem.horizon_work)
def _expected_return(problem: Problem) -> Scalar:
    initial, (finite, doomed) = problem.model.initial, _finite_values(problem.prepare())
    is_doomed = None if doomed is None else (doomed & (initial > 0)).any()
    return minus_infinity(is_doomed, matmul(initial, finite))


@entry_point(work=Problem.horizon_work)
def _action_values(problem: Problem) -> PerAction:
    problem = problem.prepare()
    if problem.horizon is None:
        table, risky = problem.bellman.lookahead(problem.finite_values()), problem.ruin[1]
    else:
        (table, _), _, risky = first_decision(problem)
    masked = ~problem.model.action_mask
    return minus_infinity(masked if risky is None else masked | risky, problem.finish(table))


@entry_point(work=Problem.horizon_work)
def _advantages(problem: Problem) -> PerAction:
    problem = problem.prepare()
    if problem.horizon is None:
        bellman, finite, (doomed, risky) = problem.bellman, problem.finite_values(), problem.ruin
        formula = bellman.lookahead(finite) - finite[:, None]
        table = with_derivative(in_float64(_precise_advantages, bellman, problem.system), formula)
        table = jnp.where(problem.model.terminal[:, None], 0, table)
        table = problem.finish(table, problem.has_values)
    else:
        (_, table), doomed, risky = first_decision(problem)
    is_sound = ~jnp.isnan(table).any()
    if doomed is not None and risky is not None:
        table = jnp.where(risky, -jnp.inf, table)
        table = jnp.where(doomed[:, None], jnp.where(risky, 0, jnp.inf), table)
    return poison(jnp.where(problem.model.action_mask, table, 0), is_sound)


def _precise_advantages(bellman: Bellman, system: System) -> PerAction:
    policy = system.policy
    bonus = bellman.earned(jnp.zeros_like(bellman.rewards), policy)[:, None]

    def corrected(_: int, table: PerAction) -> PerAction:
        return bellman.advantages(solve(system, average(policy, table)), table)

    # Advantages are unchanged by taking them as rewards, and the second pass has small values.
    passes = 1 + (system.discount.complement < _SECOND_PASS_BELOW)
    return lax.fori_loop(0, passes, corrected, bellman.rewards + bonus) - bonus
