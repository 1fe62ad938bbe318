"""Sampling one episode."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from jaxmdp._src.bellman.problem import Problem
from jaxmdp._src.model import Model
from jaxmdp._src.model.states import read_distribution
from jaxmdp._src.sampling.simulation import (
    draw_states,
    for_sampling,
    key_seed,
    read_key,
    seeded,
    stepper,
)
from jaxmdp._src.support import staging
from jaxmdp._src.support.checks import check_count, poison
from jaxmdp._src.support.derivatives import with_derivative
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.float64 import in_float64
from jaxmdp._src.support.summary import result
from jaxmdp._src.support.types import Input


@result
class Rollout(NamedTuple):
    """What `rollout` returns.

    Attributes:
        states: (T,) the state in which each step begins.
        actions: (T,) the action taken there, which is 0 in an MRP.
        rewards: (T,) what each step paid.

    Example:
        >>> import jax
        >>> import jaxmdp as jm
        >>> chain = jm.MRP([[0, 1], [0, 1]], [5, 0], terminal=[1])
        >>> jm.rollout(jax.random.key(0), chain, horizon=3).states.tolist()
        [0, 1, 1]
    """

    states: Int[Array, "T"]
    actions: Int[Array, "T"]
    rewards: Float[Array, "T"]


def rollout(
    key: Array, model: Model, policy: Input = None, *, horizon: int, start: Input = None
) -> Rollout:
    """One sampled episode of `horizon` steps. For many, use `jax.vmap` over keys.

    It pays the reward of the transition taken where the model gave one. At a terminal state it
    stays, with reward 0, and in a dead end it pays −inf.

    Args:
        key: a JAX random key. Both floats draw the same episodes from it.
        model: an MRP or an MDP.
        policy: (S, A) probabilities, a `Softmax` or (S,) actions. Time may be its first axis.
            An MRP takes none.
        horizon: the number of steps, at most 10⁸. A long eager call shows progress and can be
            interrupted.
        start: a state or a distribution over states. By default, the model's `initial`.

    Returns:
        A `Rollout` of states, actions and rewards.

    Raises:
        ValueError: an argument is bad, or over its limit.

    Example:
        >>> import jaxmdp as jm
        >>> chain = jm.MRP([[0, 1], [0, 1]], [5, 0], terminal=[1])
        >>> jm.rollout(jax.random.key(0), chain, horizon=3).rewards.tolist()
        [5.0, 0.0, 0.0]
    """
    problem = Problem.read(model, 0.0, policy, check_count(horizon, "horizon"))
    initial, valid = model.initial, True
    if start is not None:
        initial, valid = read_distribution(start, "start", model.num_states, model.labels)
    path = _rollout(read_key(key), problem, initial, valid)
    problem.verified(path.rewards)
    return path


@entry_point(work=lambda _, problem, *others: problem.horizon * staging.LEAST_STEP_WORK)
def _rollout(key: Array, problem: Problem, initial: Array, valid: Array) -> Rollout:
    problem, model = for_sampling(problem.prepare()), problem.model
    path = in_float64(_sample, key_seed(key), problem, initial)
    # The path has no derivative, but what it is paid follows the model's expected rewards.
    rewards = with_derivative(path.rewards, model.parts.rewards[path.states, path.actions])
    return poison(path._replace(rewards=rewards), problem.valid & valid)


def _sample(seed: UInt32[Array, "2"], problem: Problem, initial: Array) -> Rollout:
    start_key, key = jax.random.split(seeded(seed))
    step = stepper(problem)

    def advance(states: Array, time: Array) -> tuple[Array, Rollout]:
        actions, rewards, next_states = step(key, time, states)
        return next_states, Rollout(states[0], actions[0], rewards[0])

    start, times = draw_states(start_key, initial, 1), jnp.arange(problem.horizon, dtype=jnp.int32)
    return staging.scan(advance, start, times, length=len(times), description="rollout")[1]
