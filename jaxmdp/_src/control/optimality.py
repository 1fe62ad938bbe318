"""How far a search's values can be from V*, and which actions it cannot tell from the best."""

import jax.numpy as jnp
from jax import lax

from jaxmdp._src.bellman.bounds import error_bound, perturbation_bound, totals
from jaxmdp._src.bellman.operator import Bellman, average
from jaxmdp._src.bellman.stopping import Stopping
from jaxmdp._src.bellman.undiscounted import system_of
from jaxmdp._src.control.search_state import DONE, Search
from jaxmdp._src.linear.accuracy import ROUNDING
from jaxmdp._src.support.batch import any_in_batch
from jaxmdp._src.support.reductions import max_norm, max_of
from jaxmdp._src.support.types import ActionMask, PerAction, Policy, Scalar

_MIXING_STEPS = 1e3
"""Two states' errors are taken to differ by at most this many residuals, when judging ties."""


def advantage_noise(bellman: Bellman, stopping: Stopping, end: Search) -> PerAction:
    """How far rounding, of the model or in the search, can have moved each advantage."""

    def rounding(crude: bool) -> PerAction:
        return bellman.rounding(end.values, stopping.epsilon, crude=crude)

    if stopping.may_need_tight_bound(bellman.discount):
        noise = rounding(False)
    elif not stopping.is_final:
        noise = rounding(True)
    else:
        # A search that ended in its first phase has values of about one size.
        noise = lax.cond(
            any_in_batch(end.noise == 0), lambda: rounding(False), lambda: rounding(True)
        )
    if bellman.is_soft:
        entropy = bellman.best(end.advantages) - bellman.largest(end.advantages)
        noise += (
            4 * (stopping.epsilon + ROUNDING) * (1 + jnp.log(noise.shape[1])) * entropy[:, None]
        )
    return noise + end.noise


def optimal_actions(bellman: Bellman, end: Search, noise: PerAction) -> ActionMask:
    """The actions within rounding of the chosen one, on the scale of each state's own values."""
    discount, advantages = bellman.discount, end.advantages
    actions = bellman.argmax(advantages) if bellman.is_soft else end.policy
    residuals = jnp.abs(bellman.earned(advantages, end.policy))
    scales = jnp.where(end.noise > 0, 1, end.gross)
    share = max_of(jnp.where(scales > 0, residuals / scales, 0))
    share *= jnp.minimum(2 / discount.complement, _MIXING_STEPS)
    share += jnp.where(discount.is_one, 32 * ROUNDING, 0)
    doubt = jnp.where(end.phase == DONE, share * scales, 0)
    return bellman.legal & (
        advantages + noise >= (average(actions, advantages - noise) - doubt)[:, None]
    )


def distance_to_optimum(
    bellman: Bellman, stopping: Stopping, end: Search, noise: PerAction
) -> Scalar:
    discount, advantages, size = bellman.discount, end.advantages, max_norm(end.values)
    # An action that is further from the best than its noise cannot matter.
    low, high = bellman.best(advantages - noise), bellman.best(advantages + noise)
    rough = max_of(jnp.maximum(high, -low)) / discount.complement
    rough = jnp.where(discount.is_one, jnp.inf, rough)
    if discount.near_one:
        rough = jnp.where(end.refining.is_clear, perturbation_bound(stopping, end.gross), rough)
    arguments = bellman, end.policy, advantages, noise, stopping.epsilon * size
    return error_bound(stopping, discount, size, end.phase == DONE, rough, _tight_bound, *arguments)


def _tight_bound(
    bellman: Bellman, policy: Policy, advantages: PerAction, noise: PerAction, rounding: Scalar
) -> Scalar:
    """V* is at least the policy's own values, and at most any vector that no backup raises."""
    discount, shortfall = bellman.discount, bellman.earned(advantages, policy)
    (error, doubt, lifetime), neglected = totals(
        system_of(bellman.kernel, policy, discount),
        shortfall,
        average(policy, noise),
        jnp.where(discount.is_one, jnp.ones_like(shortfall), 0),
        rounding=rounding,
    )
    above = error + 1.25 * doubt
    excess = jnp.maximum(max_of(bellman.best(bellman.advantages(above, advantages + noise))), 0)
    # At γ = 1 nothing bounds every policy's lifetime, so the excess is charged for this one's.
    steps = jnp.where(discount.is_one, 1 + max_of(lifetime), 1 / discount.complement)
    return max_of(jnp.abs(error) + 1.25 * doubt) + 2.25 * neglected + excess * steps
