"""The derivative of optimal values, from the Bellman equation and not from the search."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxmdp._src.bellman.problem import average
from jaxmdp._src.control.search import Control
from jaxmdp._src.linear import solve
from jaxmdp._src.support.derivatives import is_zero, sparse_jvp
from jaxmdp._src.support.types import Actions, PerAction, PerState

Optimum = tuple[PerState, PerAction]
"""Optimal values and their advantages."""


@jax.custom_jvp
def differentiable(found: Optimum, actions: Actions, control: Control) -> Optimum:
    """`found`, with its derivatives in the arrays of `control`."""
    return found


def _jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Optimum, Optimum]:
    """By the envelope theorem, dV = d(backup) + γ P dV under the optimal policy.

    A soft policy is built from the differentiable advantages, which makes higher orders right too.
    """
    _, actions, control = primals
    values, advantages = differentiable(*primals)
    chooser = control.chooser
    policy = actions if chooser.temperature is None else chooser.choose(advantages)
    leaves, structure = jax.tree.flatten(control)

    def lookahead(leaves: list) -> PerAction:
        moved = jax.tree.unflatten(structure, leaves)
        return moved.rewards + moved.discount.gamma * moved.kernel.expect(values)

    direct = sparse_jvp(lookahead, leaves, jax.tree.leaves(tangents[2]))
    paid = average(policy, direct)
    if chooser.temperature is not None and not is_zero(warming := tangents[2].chooser.temperature):
        log_policy = jnp.where(chooser.legal, chooser.log_policy(advantages), 0)
        paid -= warming * average(policy, log_policy)
    change = solve(control.system(policy), jnp.where(chooser.terminal, 0, paid))
    indirect = control.discount.gamma * control.kernel.expect(change) - change[:, None]
    return (values, advantages), (change, direct + indirect)


differentiable.defjvp(_jvp, symbolic_zeros=True)
