"""An objective over a fixed number of decisions: one pass forwards, and one backwards."""

from dataclasses import replace
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmdp._src.bellman.operator import average
from jaxmdp._src.bellman.problem import Problem
from jaxmdp._src.evaluate.horizon import distributions
from jaxmdp._src.model import MDP
from jaxmdp._src.model.policy import probabilities_of
from jaxmdp._src.optimize.occupancy_objectives import Objective, counts_each_decision
from jaxmdp._src.optimize.slopes import advantages_from, value_and_slope
from jaxmdp._src.support.float64 import with_float64_value
from jaxmdp._src.support.types import PerAction, PerState, Scalar


def within_horizon(
    problem: Problem, objective: Objective
) -> tuple[Scalar, PerAction, Array, Array]:
    """The objective, the occupancy, and the weight and the advantages of each row of the policy."""
    model, discount, horizon = problem.model, problem.discount, problem.horizon or 0
    policies = jnp.broadcast_to(problem.policy, (horizon, *model.kernel.shape))
    policies = jax.vmap(probabilities_of, (None, 0))(model, policies)
    weights = with_float64_value(_weights, problem)
    visits = weights[:, None] * distributions(problem)
    by_time = problem.finish(visits[..., None] * policies, ~model.dead_ends.any())
    occupancy = by_time.sum(axis=0)

    # Objectives turn an average into a total by dividing it by 1 − γ.
    remainder = None if discount.remainder is None else 0 * discount.remainder
    shorter = replace(discount, given=1 - weights[0], distance=weights[0], remainder=remainder)
    of_occupancy = partial(objective, cast(MDP, model), shorter)
    if problem.is_timed and counts_each_decision(objective):
        value, slope = value_and_slope(lambda rho: jax.vmap(of_occupancy)(rho).sum(), by_time)
    else:
        value, slope = value_and_slope(of_occupancy, occupancy)

    def back_up(values: PerState, step: tuple[PerAction, PerAction]) -> tuple[PerState, PerAction]:
        policy, rewards = step
        table = jnp.where(model.action_mask, rewards, 0)
        table += discount.gamma * model.kernel.expect(values)
        return average(policy, table), advantages_from(model, policy, table)

    steps = policies, jnp.broadcast_to(slope, policies.shape)
    advantages = lax.scan(back_up, jnp.zeros(model.num_states), steps, reverse=True)[1]
    if problem.is_timed:
        return value, occupancy, visits, advantages
    totals = visits.sum(axis=0)
    # A state that is never visited takes the advantages of the first decision.
    shares = visits / jnp.where(totals > 0, totals, 1)[None]
    shares = shares.at[0].add(totals == 0)
    return value, occupancy, totals, (shares[..., None] * advantages).sum(axis=0)


def _weights(problem: Problem) -> Float[Array, "T"]:
    """γ^t, divided by their sum."""
    gamma = problem.discount.gamma
    powers = lax.scan(
        lambda power, _: (gamma * power, power), jnp.ones(()), length=problem.horizon
    )[1]
    return powers / powers.sum()
