"""The default optimiser: resilient steps (Rprop), which use only the sign of each derivative.

An exact gradient has no noise to average, but its entries span many orders of magnitude, and all
of them scale with the rewards. Signs ignore both, so there is no learning rate to tune.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from jaxmdp._src.support.types import ActionMask, PerAction

_GROWTH, _SHRINKAGE = 1.2, 0.5
_WIDEST_GAP = 40.0
"""No logit falls further than this behind the best, so a discarded action can soon come back."""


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


def for_logits(legal: ActionMask) -> optax.GradientTransformation:
    """Long steps, after which each state's legal logits lie between −`_WIDEST_GAP` and 0."""

    def confine(steps: PerAction, logits: PerAction) -> PerAction:
        moved = logits + steps
        moved -= jnp.where(legal, moved, -jnp.inf).max(axis=1, keepdims=True)
        return jnp.where(legal, jnp.maximum(moved, -_WIDEST_GAP) - logits, 0)

    return optax.chain(resilient(first=0.1, largest=2.0), optax.stateless(confine))
