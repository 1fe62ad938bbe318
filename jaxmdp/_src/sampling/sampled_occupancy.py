"""Occupancy estimated from sampled episodes."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmdp._src.bellman.problem import Problem
from jaxmdp._src.evaluate.occupancy import check_normalizable, exact_occupancy
from jaxmdp._src.model import Model
from jaxmdp._src.model.policy import even_over
from jaxmdp._src.sampling.episodes import LANES, Episodes, Moment, check_length, round_lanes, verify
from jaxmdp._src.sampling.simulation import Transition, draw_states, read_key, seeded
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
    """An estimate of `occupancy`, or for an MRP of `state_occupancy`, from `episodes` episodes.

    Each visit at time t counts γ^t. Its derivative is that of the exact occupancy.
    """
    problem = Problem.read(model, gamma, policy, horizon)
    check_normalizable(problem, normalize)
    check_length(problem)
    episodes = check_count(episodes, "episodes", 1)
    table = _estimate(read_key(key), problem, episodes, bool(normalize))
    verify(problem, table, model.initial)
    return table if model.has_actions else table[:, 0]


@entry_point(static_argnames=("episodes", "normalize"))
def _estimate(key: Array, problem: Problem, episodes: int, normalize: bool) -> PerAction:
    evaluator = problem.prepare()
    valid, is_one = evaluator.valid, evaluator.discount.is_one
    if problem.horizon is None:
        valid &= ~(
            is_one if normalize else evaluator.visited_for_ever(problem.model.initial > 0).any()
        )
    job = Episodes.of(key, problem, evaluator, episodes, valid)
    visits, done = in_float64(_count_visits, job)
    visits = (
        visits / visits.sum() if normalize else jnp.where((job.ends & is_one)[:, None], 0, visits)
    )
    return poison(with_derivative(visits, exact_occupancy(problem, normalize)), valid & done)


def _count_visits(job: Episodes) -> tuple[PerAction, Flag]:
    model, (blocks, size) = job.model, even_parts(job.count, LANES)
    size = round_lanes(size)

    def tally(
        totals: tuple[PerAction, Array], now: Moment, step: Transition
    ) -> tuple[PerAction, Array]:
        visits, shares = totals
        return visits.at[now.states, step.actions].add(now.weight * shares), shares

    run = job.runner(tally)

    def add_block(visits: PerAction, block: Count) -> tuple[PerAction, Flag]:
        start_key, key = jax.random.split(jax.random.fold_in(seeded(job.seed), block))
        is_counted = block * size + jnp.arange(size, dtype=jnp.int32) < job.count
        shares = jnp.where(is_counted, 1 / job.count, 0)
        (visits, _), last = run(key, draw_states(start_key, model.initial, size), (visits, shares))
        return visits.at[last.states, 0].add(_weight_left(job, last) * shares), job.is_done(last)

    visits, done = lax.scan(
        add_block, jnp.zeros(model.kernel.shape), jnp.arange(blocks, dtype=jnp.int32)
    )
    evenly = visits.sum(axis=1, keepdims=True) * even_over(model.action_mask)
    return jnp.where(model.terminal[:, None], evenly, visits), done.all()


def _weight_left(job: Episodes, last: Moment) -> Scalar:
    """Episodes that have all ended stay put, for steps that need no simulating."""
    discount = job.discount
    steps = jnp.inf if job.horizon is None else (job.horizon - last.time).astype(float)
    discounted = last.weight * (1 - discount.gamma**steps) / discount.complement
    undiscounted = 0 if job.horizon is None else steps
    return jnp.where(last.all_ended, jnp.where(discount.is_one, undiscounted, discounted), 0)
