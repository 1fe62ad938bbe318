"""The reward per step of a policy, and where it spends its time, in the long run."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxmdp._src.average.classes import Classes
from jaxmdp._src.average.limit import with_good_anchors
from jaxmdp._src.average.long_run_derivatives import Inputs, Terms, differentiable
from jaxmdp._src.average.power_iteration import MOST_STEPS, power_iteration
from jaxmdp._src.bellman.dead_ends import can_reach
from jaxmdp._src.bellman.problem import Problem, numerical_failure
from jaxmdp._src.linear.solvers.richardson import affordable_backups
from jaxmdp._src.linear.tuning import DENSE_WORKSPACE_STATES, ITERATE_FROM
from jaxmdp._src.model import Model
from jaxmdp._src.support.arrays import default_float, is_float
from jaxmdp._src.support.batch import any_in_batch
from jaxmdp._src.support.checks import ConvergenceError, has_failed, poison
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.float64 import in_float64
from jaxmdp._src.support.summary import result
from jaxmdp._src.support.types import Flag, Input, PerState, Policy, StateMask

_FACTOR_ENTRIES = 2**19
"""Under `vmap`, a CPU takes as many chains at once as have dense factors of this size in all."""


@result(gain="S", bias="S", distribution="S")
class AverageReward(NamedTuple):
    """The long run of a policy: V = gain / (1 − γ) + bias + O(1 − γ).

    Attributes:
        gain: (S,) the reward per step from each state, and −inf where a dead end may be reached.
        bias: (S,) the total by which rewards exceed the gain, and −inf where the gain is. Its
            long-run mean is 0 from every state.
        distribution: (S,) the share of time spent in each state, from the model's `initial`.

    Example:
        >>> import jaxmdp as jm
        >>> jm.average_reward(jm.MRP([[0, 1], [1, 0]], [1, 3])).gain.tolist()
        [2.0, 2.0]
    """

    gain: PerState
    bias: PerState
    distribution: PerState


def average_reward(model: Model, policy: Input = None) -> AverageReward:
    """The gain g = P* r and the bias h, with g + h = r + P h and P* h = 0.

    P* is the limit of the averages of the powers of P. The chain may be periodic, and may have
    several recurrent classes. A derivative is NaN if the change would let the chain leave one of
    them for another, since the result then jumps.

    Args:
        model: an `MRP` or an `MDP`.
        policy: (S, A) probabilities or (S,) actions. An MRP takes none.

    Returns:
        An `AverageReward`.

    Raises:
        ValueError: if the policy does not fit the model.
        ConvergenceError: if the result overflows, or cannot be certified.

    Example:
        >>> import jaxmdp as jm
        >>> jm.average_reward(jm.MRP([[0, 1], [1, 0]], [1, 3]))
        AverageReward
          gain: [2, 2]
          bias: [-0.5, 0.5]
          distribution: [0.5, 0.5]
    """
    return AverageReward(*_checked_long_run(model, policy, has_rewards=True))


def stationary_distribution(model: Model, policy: Input = None) -> PerState:
    """The long-run share of time in each state: μ = initial P*, so that μ = μ P.

    It is `average_reward(model, policy).distribution`, without the work for the rest. The chain
    may be periodic. The model's `initial` matters only if there are several recurrent classes.

    Args:
        model: an `MRP` or an `MDP`.
        policy: (S, A) probabilities or (S,) actions. An MRP takes none.

    Returns:
        (S,) probabilities, each within 1e-6 of its own size. A transient state has exactly 0.

    Raises:
        ValueError: if the policy does not fit the model.
        ConvergenceError: if the result cannot be certified.

    Example:
        >>> import jaxmdp as jm
        >>> jm.stationary_distribution(jm.MRP([[0.75, 0.25], [0.75, 0.25]], [0, 0])).tolist()
        [0.75, 0.25]
    """
    return _checked_long_run(model, policy, has_rewards=False)[0]


def _checked_long_run(model: Model, policy: Input, *, has_rewards: bool) -> Terms:
    problem = Problem.read(model, 1.0, policy)
    terms = _long_run(problem, has_rewards, has_rewards and model.may_have_dead_ends)
    if has_failed(terms[0]):
        raise problem.underflow_failure() or long_run_failure(model)
    return terms


@entry_point(static_argnums=(1, 2))
def _long_run(problem: Problem, has_rewards: bool, may_have_dead_ends: bool) -> Terms:
    evaluator, model = problem.prepare(), problem.model
    policy, doomed = evaluator.policy, jnp.zeros(model.num_states, bool)
    if is_float(policy):
        policy = jnp.where(model.action_mask | model.terminal[:, None], policy, 0)
    if may_have_dead_ends:
        doomed = can_reach(model.kernel.weighted(policy), model.dead_ends)
    rewards = model.parts.rewards if has_rewards else None
    inputs = Inputs(model.kernel, policy, model.initial, rewards)
    chunk = max(1, _FACTOR_ENTRIES // model.num_states**2)
    terms, classes = in_float64(_evaluate, inputs, chunk=chunk)
    valid = evaluator.valid & is_free_of_underflow(evaluator, policy, classes)
    return finish(terms, inputs, classes, doomed, valid)[0]


def is_free_of_underflow(problem: Problem, policy: Policy, classes: Classes) -> Flag | bool:
    """Whether no probability that float32 lost can change the long run of `policy`."""
    if not problem.may_underflow:
        return True
    labels = jnp.where(classes.recurrent, classes.labels, -1)
    underflow = problem.underflow(policy)
    return underflow.spares_long_run(classes.anchors, labels, problem.model.dead_ends)


def _evaluate(inputs: Inputs) -> tuple[Terms, Classes]:
    zeros = jnp.zeros_like(inputs.initial)
    (kernel, policy), (*_, initial, rewards) = inputs.kernel.collapsed(inputs.policy), inputs

    def by_solving() -> tuple[Terms, Classes]:
        like = [zeros] * (1 if rewards is None else 3)
        return with_good_anchors(inputs.terms, like, kernel, policy, zeros)[:2]

    is_factorable = kernel.has_entries or len(zeros) <= DENSE_WORKSPACE_STATES
    if rewards is not None or (len(zeros) < 2 * ITERATE_FROM if kernel.is_dense else is_factorable):
        return by_solving()
    # Products may find the distribution without the graph search, and sooner than an elimination.
    budget = affordable_backups(len(zeros), is_dense=True) if kernel.is_dense else MOST_STEPS
    mass, is_certified = power_iteration(kernel.under(policy), budget)
    states = jnp.arange(len(mass), dtype=jnp.int32)
    found = [mass * initial.sum()], Classes(mass > 0, states == mass.argmax(), 0 * states)
    return lax.cond(any_in_batch(~is_certified), by_solving, lambda: found)


def finish(
    terms: Terms, inputs: Inputs, classes: Classes, doomed: StateMask, valid: Flag
) -> tuple[Terms, Flag]:
    """Add derivatives and the −inf of `doomed` states, and say if it is valid, or else NaN."""
    valid &= jnp.isfinite(jnp.stack(terms)).all()
    *earnings, distribution = differentiable(terms, inputs, classes, doomed)
    terms = [*(jnp.where(doomed, -jnp.inf, term) for term in earnings), distribution]
    return poison(terms, valid), valid


def long_run_failure(model: Model) -> ValueError:
    if not model.is_valid:
        return numerical_failure(model)
    return ConvergenceError(
        f"The bias overflows {default_float()}, or the chain moves between some of its states too "
        "rarely for the solver to certify its long run. Scale the rewards down, set negligible "
        "probabilities to 0, or use a gamma below 1."
    )
