"""The policy behind an occupancy measure."""

import jax.numpy as jnp
import numpy as np

from jaxmdp._src.model.alignment import check_one_order
from jaxmdp._src.model.labels import Labels
from jaxmdp._src.support.arrays import (
    as_floats,
    namespace,
)
from jaxmdp._src.support.checks import (
    check_entries,
    check_not_negative,
    check_shape,
    poison,
    read_flags,
    require,
)
from jaxmdp._src.support.probabilities import (
    clip_rounding,
)
from jaxmdp._src.support.types import Input, PerAction


def policy_from_occupancy(occupancy: Input, *, action_mask: Input = None) -> PerAction:
    """π(a | s) = ρ(s, a) / Σ_a ρ(s, a), and uniform over legal actions where s is never visited.

    Args:
        occupancy: ρ, (S, A). It need not be normalised.
        action_mask: (S, A), True where an action is legal. By default all are.

    Returns:
        Probabilities (S, A).

    Raises:
        ValueError: if an entry is negative, not finite, or on a masked action.

    Example:
        >>> policy_from_occupancy([[0.25, 0.75], [0, 0]]).tolist()
        [[0.25, 0.75], [0.5, 0.5]]
    """
    check_one_order(Labels(), {"occupancy": occupancy, "action_mask": action_mask})
    mass = as_floats(occupancy, "occupancy")
    if mass.ndim != 2:
        raise ValueError(f"occupancy must have shape (S, A), not {mass.shape}.")
    mass = clip_rounding(mass, mass.shape[1])
    legal, valid = read_flags(
        np.ones(mass.shape, bool) if action_mask is None else action_mask, "action_mask"
    )
    check_shape(legal, "action_mask", mass.shape)
    valid &= check_not_negative(mass, "occupancy")
    valid &= check_entries(
        mass, "occupancy", legal | (mass == 0), "0, as action_mask rules out that action"
    )
    valid &= require(
        legal.any(axis=1), lambda s: f"action_mask leaves no legal action in state {s}."
    )
    xp = namespace(mass, legal)
    mass = xp.where(legal, mass, 0)
    weights = xp.where(mass.sum(axis=1, keepdims=True) > 0, mass, legal.astype(mass.dtype))
    return poison(jnp.asarray(weights / weights.sum(axis=1, keepdims=True), float), valid)
