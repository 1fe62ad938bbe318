"""One-step backups, and the greedy policy."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmdp._src.bellman.problem import Problem, numerical_failure
from jaxmdp._src.linear import Discount
from jaxmdp._src.model import MDP, Model, read_gamma
from jaxmdp._src.model.alignment import aligned
from jaxmdp._src.model.process import check_model, in_default_float
from jaxmdp._src.support.arrays import as_floats
from jaxmdp._src.support.checks import check_shape, has_failed, poison, require
from jaxmdp._src.support.derivatives import recomputed
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.types import Input, PerAction, PerState


@recomputed
def lookahead(model: Model, discount: Discount, values: PerState) -> PerAction:
    """r + γPV for every action, masked or not."""
    return model.parts.rewards + discount.gamma * model.kernel.expect(values)


def backup(model: Model, gamma: Input, values: Input, policy: Input = None) -> PerState:
    """The expectation backup Σ_a π(a | s) (r(s, a) + γ Σ_s' P(s' | s, a) V(s')).

    >>> import jaxmdp as jm
    >>> jm.backup(jm.MRP([[0.75, 0.25], [0.25, 0.75]], [1, 3]), 0.5, [4, 8]).tolist()
    [3.5, 6.5]
    """
    problem = Problem.read(model, gamma, policy)
    return _verified(model, _backup(problem, _read_values(model, values)))


def optimal_backup(mdp: MDP, gamma: Input, values: Input) -> PerState:
    """The optimality backup max_a (r(s, a) + γ Σ_s' P(s' | s, a) V(s')), over legal actions."""
    return _maximize(mdp, gamma, values)[0]


def greedy_policy(mdp: MDP, gamma: Input, values: Input) -> PerAction:
    """The one-hot (S, A) policy that attains `optimal_backup`. Ties go to the first action."""
    return _maximize(mdp, gamma, values)[1]


def _maximize(mdp: MDP, gamma: Input, values: Input) -> tuple[PerState, PerAction]:
    check_model(mdp, needs_actions=True)
    best, policy = _greedy(in_default_float(mdp), read_gamma(gamma), _read_values(mdp, values))
    return _verified(mdp, best), policy


def _read_values(model: Model, values: Input) -> Any:
    array = as_floats(aligned(values, "values", model.labels, "S"), "values")
    check_shape(array, "values", (model.num_states,))
    require(
        abs(array) < np.inf,
        lambda s: f"values must be finite, but it is {array[s]} at {model.labels.state(s)}.",
        array,
    )
    return array


def _verified(model: Model, result: PerState) -> PerState:
    if has_failed(result):
        raise numerical_failure(model)
    return result


@entry_point
def _backup(problem: Problem, values: PerState) -> PerState:
    evaluator = problem.prepare()
    table = evaluator.probabilities * lookahead(problem.model, evaluator.discount, values)
    return evaluator.finish(table.sum(axis=1), jnp.isfinite(values).all())


@entry_point
def _greedy(mdp: Model, discount: Discount, values: PerState) -> tuple[PerState, PerAction]:
    table = lookahead(mdp, discount.checked(), values)
    actions = jnp.where(mdp.action_mask, table, -jnp.inf).argmax(axis=1)
    policy = jax.nn.one_hot(actions, mdp.num_actions, dtype=float)
    valid = jnp.isfinite(table).all() & jnp.isfinite(values).all()
    return poison(((policy * table).sum(axis=1), policy), valid)
