"""Values estimated from sampled episodes."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jaxmdp._src.bellman.problem import Evaluator, Problem
from jaxmdp._src.evaluate.horizon import finite_values
from jaxmdp._src.linear import solve
from jaxmdp._src.model import Model
from jaxmdp._src.sampling.episodes import LANES, TAIL, Episodes, check_length, round_lanes, verify
from jaxmdp._src.sampling.simulation import read_key, seeded
from jaxmdp._src.support.arrays import max_norm
from jaxmdp._src.support.batch import any_in_batch, even_parts
from jaxmdp._src.support.checks import check_count, poison
from jaxmdp._src.support.derivatives import with_derivative
from jaxmdp._src.support.devices import split_rows
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.float64 import in_float64
from jaxmdp._src.support.summary import result
from jaxmdp._src.support.types import (
    Count,
    Input,
    PerState,
    Scalar,
)


@result(values="S", std_errors="S")
class Estimate(NamedTuple):
    values: PerState
    std_errors: PerState
    """The standard error of each mean. It is infinite for a single episode."""
    truncation_bound: Scalar
    """The most that stopping episodes early can have moved any value."""
    horizon: Count
    """The length of the longest episode."""


def monte_carlo(
    key: Array,
    model: Model,
    gamma: Input,
    policy: Input = None,
    *,
    episodes: int,
    horizon: int | None = None,
    mesh: Mesh | None = None,
) -> Estimate:
    """V(s) as the mean return of `episodes` episodes from each state s.

    Without a `horizon`, episodes run until they end or until what is left is under 1e-4 of the
    largest reward. A `mesh` splits them over its devices, and does not change the samples.
    Sampling has no derivative, so `values` has that of the exact values that it estimates.

    >>> import jaxmdp as jm
    >>> model = jm.MRP([[1.0]], [1])
    >>> estimate = jm.monte_carlo(jax.random.key(0), model, 0.5, episodes=10, horizon=3)
    >>> estimate.values.tolist(), round(float(estimate.truncation_bound), 4)
    ([1.75], 0.25)
    """
    problem = Problem.read(model, gamma, policy, horizon)
    check_length(problem)
    estimate = _monte_carlo(read_key(key), problem, check_count(episodes, "episodes", 1), mesh)
    verify(problem, estimate.values)
    return estimate


def _layout(num_states: int, episodes: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The number and size of the blocks of start states, and of episodes. A task is one of each."""
    episode_blocks = even_parts(episodes, LANES)
    return even_parts(num_states, LANES // episode_blocks[1]), episode_blocks


class _Sample(NamedTuple):
    """The returns of each task, by start state."""

    counts: Float[Array, "tasks states"]
    means: Float[Array, "tasks states"]
    deviations: Float[Array, "tasks states"]
    steps: Int[Array, "tasks"]
    done: Bool[Array, "tasks"]


@entry_point(static_argnames=("episodes", "mesh"))
def _monte_carlo(key: Array, problem: Problem, episodes: int, mesh: Mesh | None) -> Estimate:
    evaluator, num_states = problem.prepare(), problem.model.num_states
    valid = evaluator.valid
    if problem.horizon is None:
        valid &= ~evaluator.pays_for_ever.any()
    job = Episodes.of(key, problem, evaluator, episodes, valid)
    (state_blocks, _), (episode_blocks, _) = _layout(num_states, episodes)
    tasks = jnp.arange(state_blocks * episode_blocks, dtype=jnp.int32)
    sample: _Sample = split_rows(partial(in_float64, _sample_returns), tasks, job, mesh)

    counts, means, deviations = (
        part.reshape(episode_blocks, -1)[:, :num_states] for part in sample[:3]
    )
    values, deviation = _pool(counts / episodes, means, deviations)
    std_errors = (
        deviation / (episodes - 1) ** 0.5 if episodes > 1 else jnp.full_like(values, jnp.inf)
    )
    exact = evaluator.values() if problem.horizon is None else finite_values(problem)
    bound = lax.stop_gradient(_truncation_bound(problem, evaluator, sample.steps.max()))
    estimate = Estimate(with_derivative(values, exact), std_errors, bound, sample.steps.max())
    return poison(estimate, valid & sample.done.all() & jnp.isfinite(values).all())


def _pool(
    shares: Float[Array, "blocks S"],
    means: Float[Array, "blocks S"],
    deviations: Float[Array, "blocks S"],
) -> tuple[PerState, PerState]:
    """The mean and the standard deviation of all the blocks together."""
    mean = means[0] + (shares * (means - means[:1])).sum(axis=0)
    spreads = jnp.hypot(deviations, means - mean[None])
    # Scaling keeps the squares of very large or small returns within float32.
    scale = jnp.maximum(spreads.max(axis=0), jnp.finfo(mean.dtype).tiny)
    return mean, scale * jnp.sqrt((shares * (spreads / scale[None]) ** 2).sum(axis=0))


def _sample_returns(tasks: Int[Array, "tasks"], job: Episodes) -> _Sample:
    num_states = job.model.num_states
    (state_blocks, block_states), (_, block_episodes) = _layout(num_states, job.count)
    lanes = block_states * block_episodes
    run = job.runner(lambda returns, now, step: returns + now.weight * step.rewards)

    def sample(task: Count) -> _Sample:
        episode_block, state_block = jnp.divmod(task, state_blocks)
        states = state_block * block_states + jnp.arange(block_states, dtype=jnp.int32)
        starts = jnp.repeat(jnp.minimum(states, num_states - 1), block_episodes)
        starts = jnp.pad(starts, (0, round_lanes(lanes) - lanes), mode="edge")
        returns, last = run(
            jax.random.fold_in(seeded(job.seed), task), starts, jnp.zeros(len(starts))
        )
        returns = returns[:lanes].reshape(block_states, block_episodes)
        episodes = episode_block * block_episodes + jnp.arange(block_episodes, dtype=jnp.int32)
        counted = (episodes < job.count)[None]
        return _Sample(
            jnp.full(block_states, counted.sum(), float),
            returns.mean(axis=1, where=counted),
            returns.std(axis=1, where=counted),
            last.time,
            job.is_done(last),
        )

    return lax.map(sample, tasks)


def _truncation_bound(problem: Problem, evaluator: Evaluator, steps: Count) -> Scalar:
    model, discount = problem.model, evaluator.discount
    if problem.is_timed:
        return jnp.zeros(())  # The policy itself ends at the horizon.
    largest = max_norm(evaluator.rewards)
    steps = steps if problem.horizon is None else jnp.int32(problem.horizon)
    decay = jnp.where(steps > 0, jnp.exp(steps.astype(float) * jnp.log1p(-discount.complement)), 1)
    discounted = jnp.where(largest > 0, decay * largest / discount.complement, 0)
    if problem.horizon is None:
        # Episodes that were stopped ran the longest. If γ^t is still large, every one had ended.
        return jnp.where(discounted > 1.01 * TAIL * largest, 0, discounted)
    if not discount.near_one:
        return discounted

    system, pays_for_ever = evaluator.system, evaluator.pays_for_ever.any()
    rewards, chain = jnp.abs(evaluator.rewards), model.kernel.weighted(evaluator.policy)

    def undiscounted() -> Scalar:
        """The expected total of |r| from the horizon on."""
        tail = lax.fori_loop(
            0, problem.horizon, lambda _, left: chain.expect(left), solve(system, rewards)
        )
        return jnp.where(
            discount.is_one, jnp.where(pays_for_ever, jnp.inf, 1.01 * tail.max()), discounted
        )

    return lax.cond(any_in_batch(discount.is_one), undiscounted, lambda: discounted)
