"""The reward per step of a policy, in the long run."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxmdp._src.average.limit import Classes, Limit
from jaxmdp._src.bellman.problem import Problem, average, numerical_failure
from jaxmdp._src.kernels import Kernel
from jaxmdp._src.model import Model
from jaxmdp._src.support.arrays import default_float, is_float
from jaxmdp._src.support.checks import ConvergenceError, has_failed, poison
from jaxmdp._src.support.derivatives import undifferentiable_at
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.float64 import in_float64, with_float64_value
from jaxmdp._src.support.summary import result
from jaxmdp._src.support.types import Input, PerAction, PerState, Policy


@result(gain="S", bias="S", distribution="S")
class AverageReward(NamedTuple):
    """V = gain / (1 − γ) + bias + O(1 − γ)."""

    gain: PerState
    """The reward per step, from each state."""
    bias: PerState
    """The total by which rewards exceed the gain. Its long-run mean is 0 from every state."""
    distribution: PerState
    """The share of time spent in each state, from the model's `initial`."""


def average_reward(model: Model, policy: Input = None) -> AverageReward:
    """g = P g and g + h = r + P h: the gain g and the bias h. An MRP takes no policy.

    The chain may be periodic, and may have several recurrent classes.

    >>> import jaxmdp as jm
    >>> jm.average_reward(jm.MRP([[0, 1], [1, 0]], [1, 3]))
    AverageReward
      gain: [2, 2]
      bias: [-0.5, 0.5]
      distribution: [0.5, 0.5]
    """
    problem = Problem.read(model, 1.0, policy)
    is_resolved = model.check_long_run(problem.policy)
    result = poison(long_run(problem), is_resolved)
    if has_failed(result.gain):
        raise long_run_failure(model)
    return result


@entry_point
def long_run(problem: Problem) -> AverageReward:
    """`average_reward`, with NaN in place of an error."""
    evaluator, model = problem.prepare(), problem.model
    policy = evaluator.policy
    if is_float(policy):
        policy = jnp.where(model.action_mask | model.terminal[:, None], policy, 0)
    classes = in_float64(Classes.of, model.kernel, policy)
    if is_float(policy):
        policy = undifferentiable_at(classes.exits(model.kernel), policy)
    result = with_float64_value(
        _long_run, model.kernel, model.parts.rewards, policy, classes, model.initial
    )
    return poison(result, evaluator.valid & jnp.isfinite(jnp.stack(result)).all())


def _long_run(
    kernel: Kernel, rewards: PerAction, policy: Policy, classes: Classes, initial: PerState
) -> AverageReward:
    limit = Limit.of(kernel, policy, classes, is_alone=False)
    gain, bias = limit.expansion(average(policy, rewards), 2)
    return AverageReward(gain, bias, limit.push(initial))


def long_run_failure(model: Model) -> ValueError:
    if not model.is_valid:
        return numerical_failure(model)
    return ConvergenceError(
        f"The bias overflows {default_float()}, or the chain moves between some of its states too "
        "rarely for the solver to certify its long run. Scale the rewards down, set negligible "
        "probabilities to 0, or use a gamma below 1."
    )
