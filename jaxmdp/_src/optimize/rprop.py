"""The default optimiser: resilient steps (Rprop), which use only the sign of each derivative.

An exact gradient has no noise to average, but its entries span many orders of magnitude, and all
of them scale with the rewards. Signs ignore both, so there is no learning rate to tune.

This is iRprop⁻ (Igel and Hüsken, 2000). `optax.rprop` will not do, because it applies each step one
call late: its first update is 0, and every later one follows the previous gradient.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, PyTree

from jaxmdp._src.support.types import ActionMask, PerAction, Scalar

_GROWTH, _SHRINKAGE = 1.2, 0.5
_LEAST_GAP = 40.0
"""An action this far behind the best has a probability below the rounding of float64."""


class ResilientState(NamedTuple):
    signs: PyTree
    sizes: PyTree


def resilient(first: float, largest: float) -> optax.GradientTransformation:
    """Each parameter's step grows while its derivative keeps its sign, and halves when it turns."""

    def init(params: PyTree) -> ResilientState:
        return ResilientState(optax.tree.zeros_like(params), optax.tree.full_like(params, first))

    def resize(size: Array, sign: Array, last_sign: Array) -> Array:
        trend = sign * last_sign
        size = jnp.where(trend > 0, size * _GROWTH, jnp.where(trend < 0, size * _SHRINKAGE, size))
        return jnp.clip(size, jnp.finfo(size.dtype).eps, largest)

    def update(
        gradient: PyTree, state: ResilientState, params: PyTree = None
    ) -> tuple[PyTree, ResilientState]:
        signs = jax.tree.map(jnp.sign, gradient)
        sizes = jax.tree.map(resize, state.sizes, signs, state.signs)
        # After an overshoot a parameter rests for a step, which damps oscillation.
        signs = jax.tree.map(lambda new, old: jnp.where(new * old < 0, 0, new), signs, state.signs)
        steps = jax.tree.map(lambda sign, size: -sign * size, signs, sizes)
        return steps, ResilientState(signs, sizes)

    return optax.GradientTransformation(init, update)


def for_any_params() -> optax.GradientTransformation:
    """Short steps, because a network's weights all move its logits at once."""
    return resilient(first=1e-3, largest=1e-2)


def for_probabilities() -> optax.GradientTransformation:
    """Steps that can grow to cross the simplex."""
    return resilient(first=0.01, largest=0.5)


def for_logits(legal: ActionMask, rewards: PerAction) -> optax.GradientTransformation:
    """Long steps, after which each state's legal logits lie within a bounded gap below 0.

    The bound lets a discarded action come back soon. It is wider beside a huge penalty, so that the
    least probability of that penalty still costs nothing next to the smallest reward.
    """

    def widest_gap(_: PerAction) -> Scalar:
        sizes = jnp.log(jnp.abs(lax.stop_gradient(rewards)))
        spread = sizes.max() - jnp.where(rewards != 0, sizes, jnp.inf).min()
        return jnp.maximum(_LEAST_GAP, _LEAST_GAP / 2 + spread)

    def confine(steps: PerAction, gap: Scalar, logits: PerAction) -> tuple[PerAction, Scalar]:
        moved, allowed = logits + steps, jnp.broadcast_to(legal, logits.shape)
        moved -= jnp.where(allowed, moved, -jnp.inf).max(axis=-1, keepdims=True)
        return jnp.where(allowed, jnp.maximum(moved, -gap) - logits, 0), gap

    confinement = optax.GradientTransformation(widest_gap, confine)
    return optax.chain(resilient(first=0.1, largest=2.0), confinement)
