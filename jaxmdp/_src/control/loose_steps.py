"""Inexact policy iteration: steps whose error is known only in norm."""

import jax.numpy as jnp

from jaxmdp._src.bellman.operator import Bellman
from jaxmdp._src.bellman.stopping import Stopping
from jaxmdp._src.control import search_tuning as tuning
from jaxmdp._src.control.search_state import AIM, DONE, EXACT, FAILED, LOOSE, Pacing, Search
from jaxmdp._src.linear.accuracy import ENTRY_TOLERANCE, ROUNDING
from jaxmdp._src.support.reductions import max_norm, max_of, min_of, sum_of
from jaxmdp._src.support.types import PerState, Scalar


def slack(bellman: Bellman, stopping: Stopping, pacing: Pacing) -> Scalar:
    """The residual that the next evaluation may leave."""
    share = jnp.asarray(1e-12)
    if stopping.method == "auto":
        settling = pacing.turnover * tuning.settling(bellman.kernel.shape[1])
        share = jnp.maximum(share, jnp.minimum(pacing.forcing, settling))
    return jnp.maximum(pacing.goal / 2, share * pacing.residual)


def improve(bellman: Bellman, stopping: Stopping, state: Search, change: PerState) -> Search:
    """Add `change` to the values, improve the policy, and see whether the search is done."""
    complement, pacing = bellman.discount.complement, state.pacing
    low, high = min_of(change), max_of(change)
    reach = jnp.maximum(high, -low)
    values, advantages = state.values + change, bellman.advantages(change, state.advantages)
    policy = bellman.improve(advantages, state.policy, 2 * ROUNDING * reach)
    residual, size = max_norm(bellman.best(advantages)), max_norm(values)
    # Most of a change may be a constant, which adds no rounding to any difference.
    noise = state.noise + bellman.arithmetic_error * (
        2 * (high - low) + complement * (reach + size)
    )
    if stopping.tol is None:
        # An error in norm has to be small beside the least value, if rounding allows that.
        least = min_of(jnp.where(bellman.terminal, size, jnp.abs(values)))
        allowed = complement * jnp.minimum(2 * AIM * size, ENTRY_TOLERANCE * least)
        goal = complement * AIM * jnp.where(noise < allowed / 2, least, size)
    else:
        allowed, goal = complement * 0.6 * stopping.tol, complement * stopping.tol / 2
    goal = jnp.maximum(goal, noise / 4)
    phase = jnp.where(residual > goal, LOOSE, jnp.where(residual + noise <= allowed, DONE, EXACT))
    # Loose evaluations can cycle, so each step without progress makes the next more exact.
    forcing = pacing.forcing * jnp.where(residual < pacing.least_residual, 1, tuning.TIGHTENING)
    turnover = sum_of(1.0 * (policy != state.policy)) / len(policy)
    pacing = Pacing(residual, jnp.minimum(residual, pacing.least_residual), goal, forcing, turnover)
    phase = jnp.where(jnp.isfinite(residual), phase, FAILED)
    return state._replace(
        values=values,
        advantages=advantages,
        policy=policy,
        evaluated=policy,
        noise=noise,
        phase=phase,
        pacing=pacing,
    )
