"""One-step backups, and the greedy policy."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmdp._src.bellman.dead_ends import if_any, minus_infinity
from jaxmdp._src.bellman.problem import TO_BE_FOUND, Problem, numerical_failure, read_values
from jaxmdp._src.kernels.graph import can_enter
from jaxmdp._src.model import MDP, Model
from jaxmdp._src.support.arrays import is_traced
from jaxmdp._src.support.checks import has_failed, poison
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.types import ActionMask, Input, PerAction, PerState


def backup(
    model: Model, gamma: Input, values: Input, policy: Input = None, *, temperature: Input = None
) -> PerState:
    """The expectation backup Σ_a π(a | s) (r(s, a) + γ Σ_s' P(s' | s, a) V(s')).

    Args:
        model: an `MRP` or an `MDP`.
        gamma: the discount factor, from 0 to 1.
        values: V, of shape (S,). An entry of −inf is a dead end.
        policy: probabilities (S, A), a `Softmax` or actions (S,). An MRP takes none.
        temperature: τ > 0 adds τ H(π(· | s)), the policy's entropy.

    Returns:
        The new values, of shape (S,).

    Raises:
        ValueError: if an argument is out of range, or the policy takes a masked action.

    Example:
        >>> import jaxmdp as jm
        >>> jm.backup(jm.MRP([[0.75, 0.25], [0.25, 0.75]], [1, 3]), 0.5, [4, 8]).tolist()
        [3.5, 6.5]
    """
    problem = Problem.read(model, gamma, policy, temperature=temperature)
    return _verified(model, _backup(problem, *_read(problem, values)))


def optimal_backup(mdp: MDP, gamma: Input, values: Input, *, temperature: Input = None) -> PerState:
    """The Bellman operator: max_a (r(s, a) + γ Σ_s' P(s' | s, a) V(s')), over legal actions.

    Args:
        mdp: the model.
        gamma: the discount factor, from 0 to 1.
        values: V, of shape (S,). An entry of −inf is a dead end.
        temperature: τ > 0 makes the max a soft one, τ log Σ_a exp(· / τ).

    Returns:
        The new values, of shape (S,).

    Raises:
        ValueError: if an argument is out of range.

    Example:
        >>> import jaxmdp as jm
        >>> jm.optimal_backup(jm.MDP([[[1.0]] * 2], [[1, 3]]), 0.5, [4]).tolist()
        [5.0]
    """
    return _maximize(mdp, gamma, values, temperature)[0]


def greedy_policy(mdp: MDP, gamma: Input, values: Input, *, temperature: Input = None) -> PerAction:
    """The policy that attains `optimal_backup`: argmax_a Q(s, a), with Q = r + γPV.

    Args:
        mdp: the model.
        gamma: the discount factor, from 0 to 1.
        values: V, of shape (S,). An entry of −inf is a dead end.
        temperature: τ > 0 gives softmax(Q / τ) instead.

    Returns:
        Probabilities of shape (S, A). Without a temperature, ties go to the first action.

    Raises:
        ValueError: if an argument is out of range.

    Example:
        >>> import jaxmdp as jm
        >>> jm.greedy_policy(jm.MDP([[[1.0]] * 2], [[1, 3]]), 0.5, [4]).tolist()
        [[0.0, 1.0]]
    """
    return _maximize(mdp, gamma, values, temperature)[1]


def _maximize(
    mdp: MDP, gamma: Input, values: Input, temperature: Input
) -> tuple[PerState, PerAction]:
    problem = Problem.read(mdp, gamma, TO_BE_FOUND, temperature=temperature)
    best, policy = _greedy(problem, *_read(problem, values))
    return _verified(mdp, best), policy


def _read(problem: Problem, values: Input) -> tuple[Any, bool]:
    """The values, and whether they or the model may hold −inf."""
    array = read_values(problem.model, values, "values", may_be_ruined=True)
    return array, problem.may_have_dead_ends or is_traced(array) or bool(array.min() == -np.inf)


def _verified(model: Model, result: PerState) -> PerState:
    if has_failed(result):
        raise numerical_failure(model)
    return result


def _lookahead(
    problem: Problem, values: PerState, may_ruin: bool
) -> tuple[PerAction, ActionMask | None]:
    """r + γPV with 0 in place of −inf, and the actions that are really worth −inf."""
    if not may_ruin:
        return problem.finish(problem.bellman.lookahead(values)), None
    kernel, doomed = jax.lax.stop_gradient(problem.model.kernel), values == -jnp.inf
    risky = if_any(doomed, lambda: can_enter(kernel, doomed), jnp.zeros(kernel.shape, bool))
    table = problem.bellman.lookahead(jnp.where(doomed, 0, values))
    return problem.finish(table, (values < jnp.inf).all()), risky | problem.model.dead_ends[:, None]


@entry_point(static_argnums=2)
def _backup(problem: Problem, values: PerState, may_ruin: bool) -> PerState:
    problem = problem.prepare()
    (table, risky), policy = _lookahead(problem, values, may_ruin), problem.probabilities
    doomed = None if risky is None else (risky & (policy > 0)).any(axis=1)
    return minus_infinity(doomed, problem.bellman.earned(table, policy))


@entry_point(static_argnums=2)
def _greedy(problem: Problem, values: PerState, may_ruin: bool) -> tuple[PerState, PerAction]:
    problem = problem.prepare()
    table, risky = _lookahead(problem, values, may_ruin)
    safe = None if risky is None else problem.model.action_mask & ~risky
    bellman = problem.bellman.confined(safe)
    if bellman.is_soft:
        best, policy = bellman.best(table), bellman.choose(table)
    else:
        policy = jax.nn.one_hot(bellman.argmax(table), table.shape[1], dtype=float)
        best = bellman.earned(table, policy)
    doomed = None if safe is None else ~safe.any(axis=1)
    return minus_infinity(doomed, best), poison(policy, ~jnp.isnan(best).any())
