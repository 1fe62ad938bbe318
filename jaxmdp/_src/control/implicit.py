"""The derivative of optimal values, from the Bellman equation and not from the search."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxmdp._src.bellman.operator import Bellman, average
from jaxmdp._src.bellman.undiscounted import system_of
from jaxmdp._src.linear import solve
from jaxmdp._src.support.derivatives import is_zero, sparse_jvp
from jaxmdp._src.support.types import Actions, PerAction, PerState

type Tables = tuple[PerState, PerAction, PerAction | None]
"""Optimal values, action values, and with a temperature the advantages."""


@jax.custom_jvp
def differentiable(found: Tables, actions: Actions, bellman: Bellman) -> Tables:
    """`found`, with its derivatives in the arrays of `bellman`."""
    return found


def _jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Tables, Tables]:
    """By the envelope theorem, dV = d(backup) + γ P dV under the optimal policy.

    A soft policy is built from the differentiable advantages, which makes higher orders right too.
    """
    _, actions, bellman = primals
    values, _, advantages = found = differentiable(*primals)
    policy = actions if advantages is None else bellman.choose(advantages)
    leaves, structure = jax.tree.flatten(bellman)
    direct = sparse_jvp(
        lambda moved: jax.tree.unflatten(structure, moved).lookahead(values),
        leaves,
        jax.tree.leaves(tangents[2]),
    )
    paid = average(policy, direct)
    if advantages is not None and not is_zero(warming := tangents[2].temperature):
        paid -= warming * average(
            policy, jnp.where(bellman.legal, bellman.log_policy(advantages), 0)
        )
    system = system_of(bellman.kernel, policy, bellman.discount)
    change = solve(system, jnp.where(bellman.terminal, 0, paid))
    table = direct + bellman.discount.gamma * bellman.kernel.expect(change)
    return found, (change, table, None if advantages is None else table - change[:, None])


differentiable.defjvp(_jvp, symbolic_zeros=True)
