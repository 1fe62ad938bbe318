"""What `solve` returns."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxmdp._src.bellman.operator import Chooser
from jaxmdp._src.support.summary import result
from jaxmdp._src.support.types import Actions, Count, Flag, PerAction, Scalar


@result(
    values="S",
    action_values="S A",
    policy="S A",
    actions="S",
    optimal_actions="S A",
    log_policy="S A",
)
class Solution(NamedTuple):
    """With a horizon, time is the first axis of each table, and index 0 is the first decision."""

    values: Float[Array, "*T S"]
    action_values: Float[Array, "*T S A"]
    """−inf for a masked action."""
    policy: Float[Array, "*T S A"]
    """One-hot, or with a temperature the softmax of the action values."""
    actions: Int[Array, "*T S"]
    optimal_actions: Bool[Array, "*T S A"]
    """Every action that ties for the best. At γ = 1 these may form a loop; `actions` never do."""
    log_policy: Float[Array, "*T S A"]
    error_bound: Scalar
    """Never below the largest true error of `values`."""
    converged: Flag
    steps: Count


def policy_tables(
    chooser: Chooser, advantages: PerAction, actions: Actions
) -> tuple[PerAction, PerAction]:
    """`policy` and `log_policy`."""
    if chooser.temperature is not None:
        return chooser.choose(advantages), chooser.log_policy(advantages)
    policy = jax.nn.one_hot(actions, advantages.shape[1], dtype=float)
    return policy, jnp.where(policy > 0, 0.0, -jnp.inf).astype(float)
