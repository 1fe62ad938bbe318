"""Values and occupancy estimated from sampled episodes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PyTree, UInt32

from jaxmdp.evaluation.horizon import finite_values
from jaxmdp.evaluation.occupancy import check_normalizable, exact_occupancy
from jaxmdp.evaluation.problem import Evaluator, Problem
from jaxmdp.evaluation.simulation import draw_states, key_seed, read_key, seeded, stepper
from jaxmdp.linalg import Discount, solve
from jaxmdp.model import Model
from jaxmdp.model.policy import probabilities_of
from jaxmdp.support.arrays import is_integer, is_traced, max_norm, take
from jaxmdp.support.batch import any_in_batch
from jaxmdp.support.checks import ConvergenceError, check_count, has_failed, poison
from jaxmdp.support.derivatives import with_derivative
from jaxmdp.support.devices import split_rows
from jaxmdp.support.summary import summarize
from jaxmdp.support.types import (
    Count,
    Flag,
    Input,
    PerState,
    Policy,
    Scalar,
    StateMask,
    pytree,
    static,
)
from jaxmdp.support.wide import widely

_LANES = 2**14
"""Episodes that are stepped together: enough to fill the cores, few enough to stay in cache."""
_TAIL = 1e-4
"""The default horizon cuts off at most this many times the largest reward."""
_LONGEST_EPISODE = 10**7


class Estimate(NamedTuple):
    values: PerState
    std_errors: PerState
    """The standard error of each mean. It is infinite for a single episode."""
    truncation_bound: Scalar
    """The most that stopping episodes early can have moved any value."""
    horizon: Count
    """The length of the longest episode."""

    __repr__ = summarize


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
    >>> estimate = jm.monte_carlo(jax.random.key(0), jm.MRP([[1.0]], [1]), 0.5, episodes=10, horizon=3)
    >>> estimate.values.tolist(), round(float(estimate.truncation_bound), 4)
    ([1.75], 0.25)
    """
    problem = Problem.read(model, gamma, policy, horizon)
    _check_length(problem)
    estimate = _monte_carlo(read_key(key), problem, check_count(episodes, "episodes", 1), mesh)
    _verify(problem, estimate.values, None)
    return estimate


def sample_occupancy(
    key: Array,
    model: Model,
    gamma: Input,
    policy: Input = None,
    *,
    episodes: int,
    horizon: int | None = None,
    normalize: bool = True,
) -> Float[Array, "S *A"]:
    """An estimate of `occupancy`, or for an MRP of `state_occupancy`, from `episodes` episodes.

    Each visit at time t counts γ^t. Its derivative is that of the exact occupancy.
    """
    problem = Problem.read(model, gamma, policy, horizon)
    check_normalizable(problem, normalize)
    _check_length(problem)
    table = _sample_occupancy(
        read_key(key), problem, check_count(episodes, "episodes", 1), bool(normalize)
    )
    _verify(problem, table, model.initial)
    return table if model.has_actions else table[:, 0]


def _check_length(problem: Problem) -> None:
    complement = problem.discount.complement
    if problem.horizon is not None or is_traced(complement, problem.model.parts.terminal):
        return
    if 0 < complement < 1e-6 and not problem.model.terminal.any():
        raise _too_long()


def _too_long() -> ConvergenceError:
    return ConvergenceError(
        f"Episodes would run past {_LONGEST_EPISODE:,} steps. Pass a horizon, or use jaxmdp.values."
    )


def _verify(problem: Problem, result: Array, visits_from: PerState | None) -> None:
    if has_failed(result):
        failure = problem.failure(visits_from)
        is_long = (
            problem.horizon is None
            and problem.discount.complement < 1e-5
            and "never ends" not in str(failure)
        )
        raise _too_long() if is_long and problem.model.is_valid else failure


@pytree
class _Episodes:
    """Everything that sampling needs, as the argument of a float64 routine."""

    seed: UInt32[Array, "2"]
    model: Model
    discount: Discount
    policy: Policy
    ends: StateMask
    valid: Flag
    count: int = static()
    horizon: int | None = static()
    is_timed: bool = static()

    @classmethod
    def of(
        cls, key: Array, problem: Problem, evaluator: Evaluator, count: int, valid: Flag
    ) -> "_Episodes":
        model, policy = problem.model, evaluator.policy
        ends = (
            model.terminal
            if problem.horizon is not None
            else model.terminal | evaluator.system.excluded
        )
        policy = policy if is_integer(policy) else probabilities_of(model, policy)
        return cls(
            key_seed(key),
            model,
            evaluator.discount,
            policy,
            ends,
            valid,
            count,
            problem.horizon,
            problem.is_timed,
        )

    def runner(self) -> Callable[..., Any]:
        """(key, start states, totals, add) -> totals after `add`ing each step, and the last `_Clock`."""
        step, discount = stepper(self.model, self.policy, self.is_timed), self.discount
        may_end = self.ends.any()

        def run(
            key: Array, states: Int[Array, "N"], totals: PyTree, add: Callable
        ) -> tuple[PyTree, _Clock]:
            def advance(carry: tuple[Array, PyTree, _Clock]) -> tuple[Array, PyTree, _Clock]:
                states, totals, clock = carry
                transition = step(key, clock.time, states)
                ended = lax.cond(
                    may_end,
                    lambda: take(self.ends, transition.next_states).all(),
                    lambda: jnp.bool_(False),
                )
                totals = add(totals, clock.weight, states, transition)
                return (
                    transition.next_states,
                    (totals),
                    _Clock(
                        clock.time + 1, clock.weight * discount.gamma, ended, transition.next_states
                    ),
                )

            def unfinished(carry: tuple[Array, PyTree, _Clock]) -> Flag:
                clock = carry[2]
                limit = _LONGEST_EPISODE if self.horizon is None else self.horizon
                return self.valid & ~self.is_done(clock) & (clock.time < limit)

            clock = _Clock(jnp.int32(0), jnp.ones(()), jnp.bool_(False), states)
            return lax.while_loop(unfinished, advance, (states, totals, clock))[1:]

        return run

    def is_done(self, clock: "_Clock") -> Flag:
        if self.horizon is not None:
            return clock.ended | (clock.time >= self.horizon)
        return clock.ended | (clock.weight <= _TAIL * self.discount.complement)


class _Clock(NamedTuple):
    time: Count
    weight: Scalar
    """γ to the power of `time`."""
    ended: Flag
    states: Int[Array, "N"]


def _blocks(count: int, most: int) -> tuple[int, int]:
    """The number and size of the fewest equal blocks, none over `most`, that cover `count`."""
    blocks = -(-count // max(most, 1))
    return blocks, -(-count // blocks)


def _layout(num_states: int, episodes: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The blocks of start states, and those of episodes. A task is one block of each."""
    episode_blocks = _blocks(episodes, _LANES)
    return _blocks(num_states, _LANES // episode_blocks[1]), episode_blocks


@jax.jit(static_argnames=("episodes", "mesh"))
def _monte_carlo(key: Array, problem: Problem, episodes: int, mesh: Mesh | None) -> Estimate:
    evaluator, num_states = problem.prepare(), problem.model.num_states
    valid = evaluator.valid
    if problem.horizon is None:
        valid &= ~evaluator.pays_for_ever.any()
    job = _Episodes.of(key, problem, evaluator, episodes, valid)
    (state_blocks, _), (episode_blocks, _) = _layout(num_states, episodes)
    tasks = jnp.arange(state_blocks * episode_blocks, dtype=jnp.int32)
    counts, means, spreads, steps, done = split_rows(
        lambda tasks, job: widely(_sample_returns, tasks, job), tasks, job, mesh
    )

    def by_state(per_task: Array) -> Float[Array, "blocks S"]:
        return per_task.reshape(episode_blocks, -1)[:, :num_states]

    shares, means, spreads = by_state(counts) / episodes, by_state(means), by_state(spreads)
    values = means[0] + (shares * (means - means[0])).sum(axis=0)
    # Scaling keeps the squares of very large or small returns within float32.
    scale = jnp.maximum(
        jnp.maximum(spreads, jnp.abs(means - values)).max(axis=0), jnp.finfo(values.dtype).tiny
    )
    variance = (shares * ((spreads / scale) ** 2 + ((means - values) / scale) ** 2)).sum(axis=0)
    std_errors = (
        scale * jnp.sqrt(variance / (episodes - 1))
        if episodes > 1
        else jnp.full_like(values, jnp.inf)
    )

    exact = evaluator.values() if problem.horizon is None else finite_values(problem)
    bound = lax.stop_gradient(_truncation_bound(problem, evaluator, steps.max()))
    estimate = Estimate(with_derivative(values, exact), std_errors, bound, steps.max())
    return poison(estimate, valid & done.all() & jnp.isfinite(values).all())


def _sample_returns(tasks: Int[Array, "tasks"], job: _Episodes) -> tuple[Array, ...]:
    """For each task and start state: the episodes, and the mean and deviation of their returns."""
    num_states, run = job.model.num_states, job.runner()
    (state_blocks, block_states), (_, block_episodes) = _layout(num_states, job.count)

    def sample(task: Count) -> tuple[Array, ...]:
        episode_block, state_block = jnp.divmod(task, state_blocks)
        starts = jnp.minimum(
            state_block * block_states + jnp.arange(block_states, dtype=jnp.int32), num_states - 1
        )
        starts = jnp.repeat(starts, block_episodes)
        key = jax.random.fold_in(seeded(job.seed), task)
        returns, clock = run(
            key,
            starts,
            jnp.zeros(len(starts)),
            lambda total, weight, _, step: total + weight * step.rewards,
        )
        returns = returns.reshape(block_states, block_episodes)
        counted = (
            episode_block * block_episodes + jnp.arange(block_episodes, dtype=jnp.int32) < job.count
        )[None]
        counts = jnp.full(block_states, counted.sum(), float)
        return (
            counts,
            returns.mean(axis=1, where=counted),
            returns.std(axis=1, where=counted),
            clock.time,
            job.is_done(clock),
        )

    return lax.map(sample, tasks)


def _truncation_bound(problem: Problem, evaluator: Evaluator, steps: Count) -> Scalar:
    model, discount = problem.model, evaluator.discount
    if problem.is_timed:
        return jnp.zeros(())  # The policy itself ends at the horizon.
    largest = max_norm(evaluator.rewards)
    decay = jnp.where(steps > 0, jnp.exp(steps.astype(float) * jnp.log1p(-discount.complement)), 1)
    discounted = jnp.where(largest > 0, decay * largest / discount.complement, 0)
    if problem.horizon is None:
        # Episodes that were stopped ran the longest. If γ^t is still large, every one had ended.
        return jnp.where(discounted > 1.01 * _TAIL * largest, 0, discounted)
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


@jax.jit(static_argnames=("episodes", "normalize"))
def _sample_occupancy(key: Array, problem: Problem, episodes: int, normalize: bool) -> Array:
    evaluator, model = problem.prepare(), problem.model
    valid = evaluator.valid
    if problem.horizon is None:
        valid &= (
            ~evaluator.discount.is_one
            if normalize
            else ~evaluator.visited_for_ever(model.initial > 0).any()
        )
    job = _Episodes.of(key, problem, evaluator, episodes, valid)
    visits, done = widely(_sample_visits, job)
    if normalize:
        visits /= visits.sum()
    else:
        visits = jnp.where((job.ends & evaluator.discount.is_one)[:, None], 0, visits)
    return poison(with_derivative(visits, exact_occupancy(problem, normalize)), valid & done)


def _sample_visits(job: _Episodes) -> tuple[Array, Flag]:
    model, discount, run = job.model, job.discount, job.runner()
    blocks, size = _blocks(job.count, _LANES)

    def sample(visits: Array, block: Count) -> tuple[Array, Flag]:
        start_key, key = jax.random.split(jax.random.fold_in(seeded(job.seed), block))
        shares = jnp.where(
            block * size + jnp.arange(size, dtype=jnp.int32) < job.count, 1 / job.count, 0
        )
        visits, clock = run(
            key,
            draw_states(start_key, model.initial, size),
            visits,
            lambda visits, weight, states, step: visits.at[states, step.actions].add(
                weight * shares
            ),
        )
        # Episodes stay where they ended, for all the steps that were not simulated.
        left = jnp.inf if job.horizon is None else (job.horizon - clock.time).astype(float)
        rest = jnp.where(
            discount.is_one,
            0 if job.horizon is None else left,
            (1 - discount.gamma**left) / discount.complement,
        )
        return visits.at[clock.states, 0].add(
            jnp.where(clock.ended, clock.weight * rest, 0) * shares
        ), job.is_done(clock)

    visits, done = lax.scan(
        sample, jnp.zeros(model.kernel.shape), jnp.arange(blocks, dtype=jnp.int32)
    )
    evenly = visits.sum(axis=1, keepdims=True) * probabilities_of(
        model, jnp.zeros(model.num_states, jnp.int32)
    )
    return jnp.where(model.terminal[:, None], evenly, visits), done.all()
