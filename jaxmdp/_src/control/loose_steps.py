"""Inexact policy iteration: steps whose error is known only in norm."""

import jax.numpy as jnp
from jax import lax

from jaxmdp._src.bellman.operator import Bellman
from jaxmdp._src.bellman.stopping import Stopping
from jaxmdp._src.control import search_tuning as tuning
from jaxmdp._src.control.search_state import AIM, DONE, EXACT, FAILED, LOOSE, Pacing, Search
from jaxmdp._src.linear.accuracy import ENTRY_TOLERANCE, ROUNDING
from jaxmdp._src.support.reductions import max_norm, max_of, min_of, sum_of
from jaxmdp._src.support.types import Count, PerState, Scalar


def slack(stopping: Stopping, pacing: Pacing) -> Scalar:
    """The residual that the next evaluation may leave."""
    share = jnp.asarray(1e-12)
    if stopping.method == "auto":
        settling = pacing.turnover * tuning.SETTLING
        share = jnp.maximum(share, jnp.minimum(pacing.forcing, settling))
    return jnp.maximum(pacing.goal / 2, share * pacing.residual)


def moved(bellman: Bellman, state: Search, change: PerState) -> Search:
    """Add `change` to the values, and improve the policy."""
    pacing = state.pacing
    offsets = pacing.offsets + change
    low, high = min_of(offsets), max_of(offsets)
    # The centre is the value nearest to 0, so that no state's offset exceeds its value.
    centre = pacing.centre + jnp.clip(-pacing.centre, low, high)
    shift = centre - pacing.centre  # What rounding kept of it.
    offsets = lax.optimization_barrier(offsets - shift)
    size = jnp.abs(centre) + (reach := jnp.maximum(high - shift, shift - low))
    noise = bellman.arithmetic_error * (3 * reach + 2 * bellman.discount.complement * size)
    if bellman.temperature is not None:
        noise += 40 * ROUNDING * bellman.temperature
    table = bellman.centred_advantages(centre, offsets)
    shortfall, policy = bellman.greedy(table, state.policy, noise / 4)
    residual = max_norm(shortfall) + 0 * size
    pacing = pacing._replace(centre=centre, offsets=offsets, shortfall=shortfall, residual=residual)
    return state._replace(values=centre + offsets, policy=policy, noise=noise, pacing=pacing)


def improve(
    bellman: Bellman, stopping: Stopping, state: Search, change: PerState, backups: Count | None
) -> Search:
    """`moved`, and then so many plain `backups`, unless the phase ends sooner."""
    if backups is None:
        return _judged(bellman, stopping, state, change)

    def back_up(carry: tuple[Search, PerState, Count]) -> tuple[Search, PerState, Count]:
        state = _judged(bellman, stopping, *carry[:2])
        return state, state.pacing.shortfall, jnp.where(state.phase == LOOSE, carry[2] - 1, -1)

    return lax.while_loop(lambda carry: carry[2] >= 0, back_up, (state, change, backups))[0]


def _judged(bellman: Bellman, stopping: Stopping, before: Search, change: PerState) -> Search:
    """`moved`, and in the phase that its residual calls for."""
    state, complement = moved(bellman, before, change), bellman.discount.complement
    values, noise, pacing = state.values, state.noise, state.pacing
    residual, size = pacing.residual, max_norm(values)
    if stopping.tol is None:
        # An error in norm has to be small beside the least value, if rounding allows that.
        least = min_of(jnp.where(bellman.terminal, size, jnp.abs(values)))
        allowed = complement * jnp.minimum(2 * AIM * size, ENTRY_TOLERANCE * least)
        goal = complement * AIM * jnp.where(noise < allowed / 2, least, size)
    else:
        allowed, goal = complement * 0.6 * stopping.tol, complement * stopping.tol / 2
    goal = jnp.maximum(goal, noise / 3)
    # An evaluation magnifies the noise by up to 1 / (1 − γ), and the policy may then chase that.
    has_stalled = (residual >= pacing.least_residual) & (complement * residual <= noise)
    phase = jnp.where(
        (residual > goal) & ~has_stalled, LOOSE, jnp.where(residual + noise <= allowed, DONE, EXACT)
    )
    # Loose evaluations can cycle, so each step without progress makes the next more exact.
    forcing = pacing.forcing * jnp.where(residual < pacing.least_residual, 1, tuning.TIGHTENING)
    pacing = pacing._replace(
        least_residual=jnp.minimum(residual, pacing.least_residual),
        goal=goal,
        forcing=forcing,
        turnover=sum_of(1.0 * (state.policy != before.policy)) / len(values),
    )
    phase = jnp.where(jnp.isfinite(residual), phase, FAILED)
    return state._replace(evaluated=state.policy, phase=phase, pacing=pacing)
