"""Occupancy estimated from sampled episodes."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmdp._src.bellman.problem import Problem
from jaxmdp._src.evaluate.occupancy import check_normalizable, exact_occupancy
from jaxmdp._src.model import Model
from jaxmdp._src.model.policy import even_over
from jaxmdp._src.sampling.episodes import (
    LANES,
    MOST_EPISODES,
    Episodes,
    Moment,
    round_lanes,
    simulate,
    verify,
    work_of,
)
from jaxmdp._src.sampling.simulation import Transition, draw_states, read_key, seeded
from jaxmdp._src.support import staging
from jaxmdp._src.support.arrays import is_traced
from jaxmdp._src.support.batch import even_parts
from jaxmdp._src.support.checks import check_count, poison
from jaxmdp._src.support.derivatives import with_derivative
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.float64 import in_float64
from jaxmdp._src.support.types import Count, Flag, Input, PerAction, Scalar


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
    """The occupancy Σ_t γ^t Pr(s_t = s, a_t = a), estimated from episodes that start at `initial`.

    Its derivative is that of the exact occupancy. A long eager call shows progress and can be
    interrupted.

    Args:
        key: a JAX random key. Both floats draw the same episodes from it.
        model: an MRP or an MDP.
        gamma: the discount factor, in [0, 1].
        policy: (S, A) probabilities or (S,) actions. With a `horizon`, time may be its first axis.
            An MRP takes none.
        episodes: how many to sample, at most 10⁹.
        horizon: the most steps in an episode. Without it, episodes run until they end or until the
            discounted visits that are left total under 1e-4.
        normalize: scale the result to sum to 1. At γ = 1 that needs a `horizon`.

    Returns:
        (S, A) like `occupancy`, or for an MRP (S,) like `state_occupancy`.

    Raises:
        ValueError: an argument is bad, or over its limit.
        ConvergenceError: with no `horizon`, episodes would last over 10⁷ steps.

    Example:
        >>> import jaxmdp as jm
        >>> chain = jm.MRP([[0, 1], [0, 1]], [0, 0], initial=0, terminal=[1])
        >>> jm.sample_occupancy(jax.random.key(0), chain, 0.5, episodes=10).round(3)
        Array([0.5, 0.5], dtype=float32)
    """
    problem = Problem.read(model, gamma, policy, horizon)
    check_normalizable(problem, normalize)
    episodes = check_count(episodes, "episodes", 1, MOST_EPISODES)
    run = partial(_estimate, episodes=episodes, normalize=bool(normalize))
    table = simulate(run, read_key(key), problem, episodes)
    verify(problem, table, model.initial)
    return table if model.has_actions else table[:, 0]


@entry_point(static_argnames=("episodes", "normalize"), work=work_of)
def _estimate(
    patience: Count | None, key: Array, given: Problem, episodes: int, normalize: bool
) -> tuple[PerAction, Flag]:
    problem = given.prepare()
    valid, is_one = problem.valid, problem.discount.is_one
    if problem.horizon is None:
        valid &= ~is_one if normalize else problem.has_finite_visits(problem.model.initial > 0)
    job = Episodes.of(key, problem, episodes, valid, patience)
    visits, steps, done = in_float64(_count_visits, job)
    visits = (
        visits / visits.sum() if normalize else jnp.where((job.ends & is_one)[:, None], 0, visits)
    )
    if is_traced(visits):
        visits = with_derivative(visits, exact_occupancy(given, normalize))
    return poison(visits, valid & done), job.gave_up(steps, done)


def _count_visits(job: Episodes) -> tuple[PerAction, Count, Flag]:
    model, (blocks, size) = job.problem.model, even_parts(job.count, LANES)
    size = round_lanes(size)

    def tally(
        totals: tuple[PerAction, Array], now: Moment, step: Transition
    ) -> tuple[PerAction, Array]:
        visits, shares = totals
        return visits.at[now.states, step.actions].add(now.weight * shares), shares

    run = job.runner(tally)

    def add_block(visits: PerAction, block: Count) -> tuple[PerAction, tuple[Count, Flag]]:
        start_key, key = jax.random.split(jax.random.fold_in(seeded(job.seed), block))
        is_counted = block * size + jnp.arange(size, dtype=jnp.int32) < job.count
        shares = jnp.where(is_counted, 1 / job.count, 0)
        (visits, _), last = run(key, draw_states(start_key, model.initial, size), (visits, shares))
        visits = visits.at[last.states, 0].add(_weight_left(job, last) * shares)
        return visits, (last.time, job.is_done(last))

    visits, (steps, done) = staging.scan(
        add_block,
        jnp.zeros(model.kernel.shape),
        jnp.arange(blocks, dtype=jnp.int32),
        length=blocks,
        description="sample_occupancy",
        unit="block",
        is_nested=True,
    )
    evenly = visits.sum(axis=1, keepdims=True) * even_over(model.action_mask)
    return jnp.where(model.terminal[:, None], evenly, visits), steps.max(), done.all()


def _weight_left(job: Episodes, last: Moment) -> Scalar:
    """Episodes that have all ended stay put, for steps that need no simulating."""
    discount, horizon = job.problem.discount, job.problem.horizon
    steps = jnp.inf if horizon is None else (horizon - last.time).astype(float)
    discounted = last.weight * (1 - discount.gamma**steps) / discount.complement
    undiscounted = 0 if horizon is None else steps
    return jnp.where(last.all_ended, jnp.where(discount.is_one, undiscounted, discounted), 0)
