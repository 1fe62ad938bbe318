"""Values estimated from sampled episodes."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jaxmdp._src.bellman.problem import Problem
from jaxmdp._src.evaluate.horizon import finite_values
from jaxmdp._src.linear import solve
from jaxmdp._src.model import Model
from jaxmdp._src.sampling.episodes import (
    LANES,
    MOST_EPISODES,
    TAIL,
    Episodes,
    round_lanes,
    simulate,
    verify,
    work_of,
)
from jaxmdp._src.sampling.simulation import read_key, seeded
from jaxmdp._src.support import staging
from jaxmdp._src.support.arrays import is_traced, take
from jaxmdp._src.support.batch import any_in_batch, even_parts
from jaxmdp._src.support.checks import check_count, poison
from jaxmdp._src.support.derivatives import with_derivative
from jaxmdp._src.support.devices import split_rows
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.float64 import in_float64
from jaxmdp._src.support.reductions import max_norm
from jaxmdp._src.support.summary import result
from jaxmdp._src.support.types import (
    Count,
    Flag,
    Input,
    PerState,
    Scalar,
)


@result(values="S", std_errors="S")
class Estimate(NamedTuple):
    """What `monte_carlo` returns.

    Attributes:
        values: (S,) the mean return from each state, and −inf if any episode met a dead end. At
            γ = 1 it is also −inf wherever the total can fall without bound.
        std_errors: (S,) the standard error of each mean. It is infinite for a single episode.
        truncation_bound: the most that stopping episodes early can have moved any value.
        horizon: the length of the longest episode.

    Example:
        >>> import jax
        >>> import jaxmdp as jm
        >>> model, key = jm.MRP([[1.0]], [1]), jax.random.key(0)
        >>> jm.monte_carlo(key, model, 0.5, episodes=10, horizon=3).std_errors.tolist()
        [0.0]
    """

    values: PerState
    std_errors: PerState
    truncation_bound: Scalar
    horizon: Count


def monte_carlo(
    key: Array,
    model: Model,
    gamma: Input,
    policy: Input = None,
    *,
    episodes: int,
    horizon: int | None = None,
    final_values: Input = None,
    mesh: Mesh | None = None,
) -> Estimate:
    """V(s) as the mean of the returns Σ_t γ^t r_t of `episodes` episodes from each state s.

    Sampling has no derivative, so the result's `values` have that of the exact values. A long eager
    call without a `mesh` shows progress and can be interrupted.

    Args:
        key: a JAX random key. Both floats draw the same episodes from it.
        model: an MRP or an MDP.
        gamma: the discount factor, in [0, 1].
        policy: (S, A) probabilities or (S,) actions. With a `horizon`, time may be its first axis.
            An MRP takes none.
        episodes: how many start from each state: at most 10⁹, and 10¹¹ from all states together.
        horizon: the most steps in an episode. Without it, episodes run until they end or until what
            is left is under 1e-4 of the largest reward.
        final_values: (S,), what each state is worth at the horizon. Terminal states are worth 0.
        mesh: devices to split the episodes over. It does not change the samples.

    Returns:
        An `Estimate`, with standard errors and a bound on the bias from stopping early.

    Raises:
        ValueError: an argument is bad, or over its limit.
        ConvergenceError: with no `horizon`, episodes would last over 10⁷ steps, or as for `values`.

    Example:
        >>> import jaxmdp as jm
        >>> model = jm.MRP([[1.0]], [1])
        >>> estimate = jm.monte_carlo(jax.random.key(0), model, 0.5, episodes=10, horizon=3)
        >>> estimate.values.tolist(), round(float(estimate.truncation_bound), 4)
        ([1.75], 0.25)
    """
    problem = Problem.read(model, gamma, policy, horizon, final_values=final_values)
    episodes = check_count(episodes, "episodes", 1, MOST_EPISODES)
    total = check_count(episodes * model.num_states, "episodes × states", 1, 100 * MOST_EPISODES)
    run = partial(_monte_carlo, episodes=episodes, mesh=mesh)
    estimate = simulate(run, read_key(key), problem, total, may_pause=mesh is None)
    verify(problem, estimate.values)
    return estimate


def _layout(num_states: int, episodes: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The number and size of the blocks of start states, and of the blocks of episodes.

    A task runs one block of episodes from each state of one block of states.
    """
    episode_blocks = even_parts(episodes, LANES)
    return even_parts(num_states, LANES // episode_blocks[1]), episode_blocks


class _Sample(NamedTuple):
    """The returns of each task, by start state."""

    counts: Float[Array, "tasks states"]
    means: Float[Array, "tasks states"]
    deviations: Float[Array, "tasks states"]
    doomed: Bool[Array, "tasks states"]
    """Whether any episode met a dead end."""
    steps: Int[Array, "tasks"]
    done: Bool[Array, "tasks"]


@entry_point(static_argnames=("episodes", "mesh"), work=work_of)
def _monte_carlo(
    patience: Count | None, key: Array, given: Problem, episodes: int, mesh: Mesh | None
) -> tuple[Estimate, Flag]:
    problem, num_states = given.prepare(), given.model.num_states
    valid = problem.valid
    is_endless = problem.horizon is None and problem.discount.near_one
    if is_endless:
        valid &= problem.has_values
    job = Episodes.of(key, problem, episodes, valid, patience)
    (state_blocks, _), (episode_blocks, _) = _layout(num_states, episodes)
    tasks = jnp.arange(state_blocks * episode_blocks, dtype=jnp.int32)
    sample: _Sample = split_rows(partial(in_float64, _sample_returns), tasks, job, mesh)

    counts, means, deviations, doomed = (
        part.reshape(episode_blocks, -1)[:, :num_states] for part in sample[:4]
    )
    values, deviation = _pool(counts / episodes, means, deviations)
    std_errors = (
        deviation / (episodes - 1) ** 0.5 if episodes > 1 else jnp.full_like(values, jnp.inf)
    )
    valid &= sample.done.all() & jnp.isfinite(values).all()
    is_doomed = doomed.any(axis=0)
    if is_endless and (ruined := problem.ruin[0]) is not None:
        is_doomed |= ruined & problem.discount.is_one
    values, std_errors = jnp.where(is_doomed, -jnp.inf, values), jnp.where(is_doomed, 0, std_errors)
    if is_traced(values):
        exact = problem.values() if problem.horizon is None else finite_values(given)
        values = with_derivative(values, exact)
    bound = lax.stop_gradient(_truncation_bound(problem, sample.steps.max()))
    estimate = Estimate(values, std_errors, bound, sample.steps.max())
    return poison(estimate, valid), job.gave_up(sample.steps, sample.done).any()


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
    problem, num_states = job.problem, job.problem.model.num_states
    (state_blocks, block_states), (_, block_episodes) = _layout(num_states, job.count)
    lanes = block_states * block_episodes
    run = job.runner(lambda returns, now, step: returns + now.weight * step.rewards)

    def sample(_: None, task: Count) -> tuple[None, _Sample]:
        episode_block, state_block = jnp.divmod(task, state_blocks)
        states = state_block * block_states + jnp.arange(block_states, dtype=jnp.int32)
        starts = jnp.repeat(jnp.minimum(states, num_states - 1), block_episodes)
        starts = jnp.pad(starts, (0, round_lanes(lanes) - lanes), mode="edge")
        returns, last = run(
            jax.random.fold_in(seeded(job.seed), task), starts, jnp.zeros(len(starts))
        )
        if problem.final_values is not None:
            returns += last.weight * take(problem.last_values, last.states)
        doomed = ~jnp.isfinite(returns) & problem.model.dead_ends.any()
        if problem.horizon is None:  # The episodes may stop before a dead end has paid.
            doomed |= take(problem.model.dead_ends, last.states)
        returns, doomed = (
            each[:lanes].reshape(block_states, block_episodes)
            for each in (jnp.where(doomed, 0, returns), doomed)
        )
        episodes = episode_block * block_episodes + jnp.arange(block_episodes, dtype=jnp.int32)
        counted = (episodes < job.count)[None]
        return None, _Sample(
            jnp.full(block_states, counted.sum(), float),
            returns.mean(axis=1, where=counted),
            returns.std(axis=1, where=counted),
            (doomed & counted).any(axis=1),
            last.time,
            job.is_done(last),
        )

    return staging.scan(
        sample,
        None,
        tasks,
        length=len(tasks),
        description="monte_carlo",
        unit="block",
        is_nested=True,
    )[1]


def _truncation_bound(problem: Problem, steps: Count) -> Scalar:
    model, discount = problem.model, problem.discount
    if problem.is_timed or problem.final_values is not None:
        return jnp.zeros(())  # The problem itself ends at the horizon.
    largest = max_norm(problem.rewards)
    steps = steps if problem.horizon is None else jnp.int32(problem.horizon)
    decay = jnp.where(steps > 0, jnp.exp(steps.astype(float) * jnp.log1p(-discount.complement)), 1)
    discounted = jnp.where(largest > 0, decay * largest / discount.complement, 0)
    if problem.horizon is None:
        # Episodes are cut off only once γ^t is small. If it is not, they all ended by themselves.
        return jnp.where(discounted > 1.01 * TAIL * largest, 0, discounted)
    if not discount.near_one:
        return discounted

    system, pays_for_ever = problem.system, problem.pays_for_ever.any()
    rewards, chain = jnp.abs(problem.rewards), model.kernel.weighted(problem.policy)

    def undiscounted() -> Scalar:
        """The expected total of |r| from the horizon on."""
        tail = lax.fori_loop(
            0, problem.horizon, lambda _, left: chain.expect(left), solve(system, rewards)
        )
        return jnp.where(
            discount.is_one, jnp.where(pays_for_ever, jnp.inf, 1.01 * tail.max()), discounted
        )

    return lax.cond(any_in_batch(discount.is_one), undiscounted, lambda: discounted)
