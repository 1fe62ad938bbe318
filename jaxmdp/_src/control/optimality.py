"""How far a search's values can be from V*, and which actions it cannot tell from the best."""

import jax.numpy as jnp
from jax import lax

from jaxmdp._src.bellman.problem import average
from jaxmdp._src.control.search import Control, Progress
from jaxmdp._src.kernels.kernel import over_actions
from jaxmdp._src.linear.accuracy import ROUNDING
from jaxmdp._src.linear.bounds import SAFETY, accumulate, advantage_noise
from jaxmdp._src.support.arrays import max_norm
from jaxmdp._src.support.batch import any_in_batch
from jaxmdp._src.support.types import ActionMask, PerAction, Scalar

_MIXING_STEPS = 1e3
"""Two states' errors are taken to differ by at most this many residuals, when judging ties."""


def certify(control: Control, progress: Progress) -> tuple[Scalar, ActionMask]:
    """The error bound and the optimal actions."""
    chooser, stopping, discount = control.chooser, control.stopping, control.discount
    advantages, size = progress.advantages, max_norm(progress.values)
    epsilon = stopping.epsilon
    noise = _noise(control, progress, crude=not stopping.rounding_matters(discount))
    # The advantages are those of the values before their last rounding.
    rounding = 2 * epsilon * size
    best = chooser.largest(advantages)
    # An action that is further from the best than its noise cannot matter.
    best_noise = (
        over_actions(
            "max",
            lambda legal, a, n: jnp.where(legal, a + n, -jnp.inf),
            chooser.legal,
            advantages,
            noise,
        )
        - best
    )
    if chooser.temperature is not None:
        best_noise = chooser.largest(noise)
    residuals = jnp.abs(chooser.best(advantages))
    rough = (residuals + best_noise).max() / discount.complement
    rough = jnp.where(discount.is_one, jnp.inf, rough)

    bound = rough
    if stopping.may_need_tight_bound(discount):
        is_loose = progress.settled & (SAFETY * rough + rounding > stopping.target(size))
        tight = lax.cond(
            any_in_batch(is_loose), lambda: _tight_bound(control, progress), lambda: rough
        )
        bound = jnp.where(is_loose, jnp.fmin(rough, tight), rough)

    residual = residuals.max()
    doubt = residual * jnp.minimum(2 / discount.complement, _MIXING_STEPS) + ROUNDING * jnp.where(
        discount.is_one, 32 * size, 0
    )
    doubt = jnp.where(progress.settled, doubt, 0)
    return SAFETY * bound + rounding, chooser.legal & (
        advantages + noise >= (best - best_noise - doubt)[:, None]
    )


def _noise(control: Control, progress: Progress, *, crude: bool) -> PerAction:
    epsilon, temperature = jnp.asarray(control.stopping.epsilon), control.chooser.temperature
    noise = advantage_noise(
        control.kernel, control.rewards, control.discount, progress.values, epsilon, crude=crude
    )
    if temperature is None:
        return noise
    return noise + (epsilon + ROUNDING) * temperature * (1 + jnp.log(noise.shape[1]))


def _tight_bound(control: Control, progress: Progress) -> Scalar:
    """V* is at least the policy's own values, and at most any vector that no backup raises."""
    chooser, discount, policy = control.chooser, control.discount, progress.policy
    noise = _noise(control, progress, crude=False)
    shortfall = chooser.earned(progress.advantages, policy)
    (error, doubt, lifetime), neglected = accumulate(
        control.system(policy),
        shortfall,
        average(policy, noise),
        jnp.where(discount.is_one, jnp.ones_like(shortfall), 0),
        rounding=control.stopping.epsilon * max_norm(progress.values),
    )
    above = error + 1.25 * doubt
    excess = jnp.maximum(
        chooser.best(control.advantages(progress.advantages + noise, above)).max(), 0
    )
    # At γ = 1 nothing bounds every policy's lifetime, so the excess is charged for this one's.
    steps = jnp.where(discount.is_one, 1 + lifetime.max(), 1 / discount.complement)
    return (jnp.abs(error) + 1.25 * doubt).max() + 2.25 * neglected + excess * steps
