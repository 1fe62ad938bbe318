"""What `solve` returns."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxmdp._src.bellman.operator import Bellman
from jaxmdp._src.support.arrays import is_integer
from jaxmdp._src.support.summary import result
from jaxmdp._src.support.types import ActionMask, Count, Flag, PerAction, PerState, Policy, Scalar


@result(
    values="S",
    action_values="S A",
    policy="S A",
    actions="S",
    optimal_actions="S A",
    log_policy="S A",
)
class Solution(NamedTuple):
    """The result of `solve`. With a horizon, time is the first axis of each table.

    Attributes:
        values: V*(s), or −inf where every policy risks a dead end.
        action_values: Q*(s, a), or −inf for an action that is masked or risks a dead end.
        policy: one-hot, or with a temperature the softmax of the action values.
        actions: a best action in each state. At γ = 1, these are sure to end.
        optimal_actions: every action that ties for the best, on the scale of its state's own
            values. At γ = 1, an arbitrary choice among them may never end.
        log_policy: the logarithm of `policy`, which stays finite where that underflows.
        error_bound: never below the largest true error of the finite `values`.
        converged: false if `max_steps` ran out.
        steps: the policies evaluated, the backups of value iteration, or the horizon.

    Example:
        >>> import jaxmdp as jm
        >>> jm.solve(jm.MDP([[[1.0]] * 3], [[1, 1, 0]]), 0.5).optimal_actions.tolist()
        [[True, True, False]]
    """

    values: Float[Array, "*T S"]
    action_values: Float[Array, "*T S A"]
    policy: Float[Array, "*T S A"]
    actions: Int[Array, "*T S"]
    optimal_actions: Bool[Array, "*T S A"]
    log_policy: Float[Array, "*T S A"]
    error_bound: Scalar
    converged: Flag
    steps: Count


def tables_of(
    whole: Bellman,
    values: PerState,
    action_values: PerAction,
    advantages: PerAction | None,
    choice: Policy,
    optimal: ActionMask,
    safe: ActionMask | None,
) -> tuple[Array, ...]:
    """The first six fields of a `Solution` at one time, from those of an `Optimum`."""
    bellman = whole.confined(safe)
    actions = choice if is_integer(choice) else choice.argmax(axis=1).astype(jnp.int32)
    if advantages is None:
        policy = jax.nn.one_hot(actions, whole.kernel.shape[1], dtype=float)
        log_policy = jnp.where(policy > 0, 0.0, -jnp.inf).astype(float)
    else:
        policy, log_policy = bellman.choose(advantages), bellman.log_policy(advantages)
    if safe is not None:
        doomed, bellman = ~safe.any(axis=1), replace(whole, legal=safe)
        values = jnp.where(doomed, -jnp.inf, values)
        optimal = jnp.where(doomed[:, None], whole.legal, optimal)
    return values, bellman.masked(action_values), policy, actions, optimal, log_policy
