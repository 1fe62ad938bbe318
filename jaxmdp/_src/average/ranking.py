"""Ranking actions as γ → 1: by gain, then by bias, then by the term after. It runs in float64."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmdp._src.average.limit import Limit
from jaxmdp._src.bellman.problem import average
from jaxmdp._src.control.search import Control
from jaxmdp._src.kernels import Kernel
from jaxmdp._src.kernels.graph import best_reachable
from jaxmdp._src.support.arrays import max_norm, take
from jaxmdp._src.support.types import (
    ActionMask,
    Actions,
    Flag,
    PerAction,
    PerState,
    Scalar,
    StateMask,
)

_SOLVE_ROUNDING = 1e-14
"""Of a term of the expansion, relative to its largest entry."""


def improve(
    control: Control, actions: Actions, limit: Limit, terms: Float[Array, "2 S"], epsilon: Scalar
) -> tuple[Actions, Flag]:
    """Switch wherever an action beats the policy's own, and say whether that can be trusted.

    `terms` are the policy's bias and the term after. Actions tie if relative errors of `epsilon`
    in the model could make them equal.
    """
    kernel, rewards = control.kernel, control.rewards
    paid, (bias, third) = average(actions, rewards), terms

    gain_size = limit.class_means(jnp.abs(paid))
    gain_error = (epsilon + _SOLVE_ROUNDING) * gain_size
    levels = _equalize(limit.class_means(paid), gain_error)
    gain, square = lax.map(limit.expect, jnp.stack([levels, levels**2]))
    # Errors in the probabilities move a gain only as far as the classes that it mixes differ.
    spread = jnp.sqrt(jnp.maximum(square - gain**2, 0))
    bias_size = jnp.abs(bias) + jnp.abs(paid) + gain_size
    nothing = jnp.zeros_like(rewards)

    def rank(tied: ActionMask, term: tuple[Array, ...]) -> tuple[ActionMask, tuple[Array, Array]]:
        payments, values, sizes, is_gain = term
        errors = epsilon * sizes + _SOLVE_ROUNDING * max_norm(jnp.abs(values) + sizes)
        change, noise = _expected_change(kernel, values, errors)
        scores, noise = payments + change, noise + epsilon * jnp.abs(payments)
        own = average(actions, scores)
        leads = scores - own[:, None]
        # The policy's own action keeps its gain exactly, whatever the errors in the model.
        noise += jnp.where(is_gain, jnp.abs(own), average(actions, noise))[:, None]
        still_tied = tied & (jnp.abs(leads) <= noise)
        return still_tied, (jnp.where(tied & (leads > noise), leads, 0), still_tied)

    criteria = (
        jnp.stack([nothing, rewards, nothing]),
        jnp.stack([gain, bias, third]),
        jnp.stack([spread, bias_size, jnp.abs(third) + bias_size]),
        jnp.array([True, False, False]),
    )
    leads, ties = lax.scan(rank, control.chooser.legal, criteria)[1]
    chosen = actions
    for lead in leads[::-1]:
        chosen = jnp.where(lead.max(axis=1) > 0, lead.argmax(axis=1).astype(jnp.int32), chosen)
    is_misled = lax.cond(
        (chosen == actions).all(),
        lambda: _has_unseen_way_up(kernel, ties[0], levels, limit.classes.recurrent),
        lambda: False,
    )
    return chosen, jnp.isfinite(criteria[1]).all() & ~is_misled


def _equalize(values: PerState, errors: PerState) -> PerState:
    """Make the `values` that are within their `errors` of each other exactly equal."""
    order = jnp.argsort(values)
    values, errors = values[order], errors[order]
    is_new = jnp.diff(values, prepend=-jnp.inf) > errors + jnp.roll(errors, 1)
    return values.at[order].set(lax.cummax(jnp.where(is_new, values, -jnp.inf)))


def _expected_change(kernel: Kernel, values: PerState, errors: PerState) -> Float[Array, "2 S A"]:
    """P values − values, and its error. Moves between equals add to neither, so rare ones show."""
    states = jnp.arange(len(values), dtype=jnp.int32)

    def total(part: Callable[[Array, Array], Array]) -> PerAction:
        def term(p: Array, there: Int[Array, "..."], here: Int[Array, "..."]) -> Array:
            gap = take(values, there) - take(values, here)
            error = take(errors, there) + take(errors, here)
            return p * jnp.where(jnp.abs(gap) > error, part(gap, error), 0)

        return kernel.fold(term, states, states[:, None], "sum")

    return jnp.stack([total(lambda gap, _: gap), total(lambda _, error: error)])


def _has_unseen_way_up(
    kernel: Kernel, tied: ActionMask, levels: PerState, recurrent: StateMask
) -> Flag:
    """Whether actions that seem to tie in gain lead to a better class, and to no worse one.

    A way out too unlikely to show in float64 is still taken in the end, if it is tried for ever.
    """
    chain = kernel.weighted(tied.astype(float))

    def can_exceed(heights: PerState) -> StateMask:
        heights = jnp.where(recurrent, heights, -jnp.inf)
        highest = best_reachable(chain, jnp.argsort(heights).astype(jnp.int32))
        return take(heights, highest) > heights

    can_rise, can_fall = lax.map(can_exceed, jnp.stack([levels, -levels]))
    return (recurrent & can_rise & ~can_fall).any()
