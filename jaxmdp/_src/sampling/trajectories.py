"""Streams of experience, in which each episode that ends is followed by a new one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxmdp._src.bellman.problem import Problem
from jaxmdp._src.kernels.categorical import Categorical
from jaxmdp._src.model import Model
from jaxmdp._src.model.process import check_model
from jaxmdp._src.sampling.simulation import (
    for_sampling,
    key_seed,
    mover,
    random_bits,
    read_key,
    seeded,
)
from jaxmdp._src.support import staging
from jaxmdp._src.support.arrays import take
from jaxmdp._src.support.checks import MOST_STEPS, check_count, check_fits, poison
from jaxmdp._src.support.derivatives import with_derivative
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.float64 import in_float64
from jaxmdp._src.support.summary import result
from jaxmdp._src.support.types import Input, pytree, static


@result
class Trajectories(NamedTuple):
    """What `trajectories` returns. Each field is (steps,) or (steps, batch).

    Attributes:
        states: the state in which each step begins.
        actions: the action taken there, which is 0 in an MRP.
        rewards: what each step paid.
        next_states: the state that it reached, before any restart.
        terminated: whether that state is terminal.
        truncated: whether the episode was instead cut off there by the model's `time_limit`.

    Example:
        >>> import jax
        >>> import jaxmdp as jm
        >>> chain = jm.MRP([[0, 1], [0, 1]], [5, 0], terminal=[1])
        >>> jm.trajectories(jax.random.key(0), chain, steps=2).terminated.tolist()
        [True, True]
    """

    states: Int[Array, "T *B"]
    actions: Int[Array, "T *B"]
    rewards: Float[Array, "T *B"]
    next_states: Int[Array, "T *B"]
    terminated: Bool[Array, "T *B"]
    truncated: Bool[Array, "T *B"]


def trajectories(
    key: Array, model: Model, policy: Input = None, *, steps: int, batch: int | None = None
) -> Trajectories:
    """Sampled steps with no padding: an episode that ends starts again from `model.initial`.

    An episode ends in a terminal state, or after the model's `time_limit`. The `rewards`,
    `terminated` and `truncated` go straight into `returns`.

    Args:
        key: a JAX random key. Both floats draw the same episodes from it.
        model: an MRP or an MDP.
        policy: (S, A) probabilities, a `Softmax` or (S,) actions. With a `time_limit`, the time
            within an episode may be its first axis. An MRP takes none.
        steps: the length of each stream, at most 10⁸.
        batch: the number of independent streams. By default there is one, and no axis for it.

    Returns:
        `Trajectories`, with time as the first axis.

    Raises:
        ValueError: an argument is bad, or the result would take over 16 GiB.

    Example:
        >>> import jaxmdp as jm
        >>> chain = jm.MRP([[0, 1, 0], [0, 0, 1], [0, 0, 1]], [1, 2, 0], initial=0, terminal=[2])
        >>> run = jm.trajectories(jax.random.key(0), chain, steps=4)
        >>> run.states.tolist(), jm.returns(run.rewards, 1, terminated=run.terminated).tolist()
        ([0, 1, 0, 1], [3.0, 2.0, 3.0, 2.0])
    """
    check_model(model)
    limit = model.time_limit
    problem = Problem.read(model, 0.0, policy, limit and min(limit, MOST_STEPS))
    shape: tuple[int, ...] = (check_count(steps, "steps", 0, MOST_STEPS),)
    shape += () if batch is None else (check_count(batch, "batch", 1),)
    check_fits("Trajectories", shape, 32, "Draw them in several calls.")
    run = _trajectories(read_key(key), problem, shape)
    problem.verified(run.rewards)
    return run


@pytree
class _Streams:
    seed: UInt32[Array, "2"]
    problem: Problem
    steps: int = static()
    count: int = static()


def _work(key: Array, problem: Problem, shape: tuple[int, ...]) -> int:
    return shape[0] * max((*shape, 1)[1], staging.LEAST_STEP_WORK)


@entry_point(static_argnums=2, work=_work)
def _trajectories(key: Array, problem: Problem, shape: tuple[int, ...]) -> Trajectories:
    problem, model = for_sampling(problem.prepare()), problem.model
    run = in_float64(_sample, _Streams(key_seed(key), problem, *(*shape, 1)[:2]))
    rewards = with_derivative(run.rewards, model.parts.rewards[run.states, run.actions])
    run = jax.tree.map(lambda field: field.reshape(shape), run._replace(rewards=rewards))
    return poison(run, problem.valid)


def _sample(streams: _Streams) -> Trajectories:
    model, steps, count = streams.problem.model, streams.steps, streams.count
    move = mover(streams.problem, steps * count)
    starts = Categorical.of_rows(model.initial[None])
    terminal, zeros = model.terminal, jnp.zeros(count, jnp.int32)
    limit = min(model.time_limit or steps + 1, steps + 1)

    def advance(
        carry: tuple[Array, Array], bits: UInt32[Array, "3 N"]
    ) -> tuple[tuple, Trajectories]:
        states, ages = carry
        states = jnp.where(ages == 0, starts.draw(bits[0], zeros), states)
        actions, rewards, next_states = move(bits[1], bits[2], ages, states)
        terminated = take(terminal, next_states)
        truncated = ~terminated & (ages + 1 == limit)
        taken = Trajectories(states, actions, rewards, next_states, terminated, truncated)
        return (next_states, jnp.where(terminated | truncated, 0, ages + 1)), taken

    # Random bits are far quicker to make all at once than step by step.
    bits = random_bits(seeded(streams.seed), steps * 3 * count).reshape(steps, 3, count)
    return staging.scan(advance, (zeros, zeros), bits, length=steps, description="trajectories")[1]
