"""From an objective's slope in the occupancy to a direction in a policy's parameters."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from jaxmdp._src.bellman.operator import average, first_best
from jaxmdp._src.model import Model
from jaxmdp._src.support.arrays import matmul
from jaxmdp._src.support.checks import check_count, check_shape, poison
from jaxmdp._src.support.types import PerAction, Scalar

_MOST_SCORES = 2**26


def value_and_slope(objective: Callable[[Array], Scalar], occupancy: Array) -> tuple[Scalar, Array]:
    def checked(occupancy: Array) -> Scalar:
        value = jnp.asarray(objective(occupancy), float)
        check_shape(value, "The objective", (), hint="Sum it to one number.")
        return value

    value, slope = jax.value_and_grad(checked)(occupancy)
    # A slope such as that of ρ log ρ is infinite at 0, where its product with ρ tends to 0.
    slope = jnp.where((occupancy == 0) & ~jnp.isfinite(slope), 0, slope)
    return poison(value, jnp.isfinite(value) & jnp.isfinite(occupancy).all()), slope


def advantages_from(model: Model, policy: PerAction, action_values: PerAction) -> PerAction:
    """Q − V, which is 0 for masked actions and in terminal states."""
    # Measured from the likeliest action, that action's own tiny advantage survives rounding.
    likeliest = first_best(policy, model.action_mask)
    table = action_values - average(likeliest, action_values)[:, None]
    table -= average(policy, table)[:, None]
    return jnp.where(model.parts.playable(), table, 0)


def natural_gradient(
    logits_of: Callable[[PyTree], Array],
    params: PyTree,
    policy: Array,
    occupancy: Array,
    advantages: Array,
) -> PyTree:
    """F⁺∇J, which is the shortest w that minimises Σ ρ (w · ∇ log π − A)² (Kakade, 2001).

    Solving it as least squares keeps the digits that forming the Fisher matrix F would lose.
    """
    flat, unflatten = ravel_pytree(params)
    name = "For a natural gradient, parameters × entries of the policy"
    check_count(flat.size * policy.size, name, maximum=_MOST_SCORES)
    jacobian = jax.jacfwd if flat.size <= policy.size else jax.jacrev
    slopes = jacobian(lambda flat: logits_of(unflatten(flat)))(flat)
    is_visited = occupancy > 0
    slopes = jnp.where(is_visited[..., None], slopes, 0)
    scores = slopes - (policy[..., None] * slopes).sum(axis=-2, keepdims=True)
    roots = jnp.where(is_visited, jnp.sqrt(jnp.where(is_visited, occupancy, 1)), 0)
    inverse = jnp.linalg.pinv((roots[..., None] * scores).reshape(policy.size, flat.size))
    return unflatten(matmul(inverse, (roots * advantages).ravel()).astype(flat.dtype))
