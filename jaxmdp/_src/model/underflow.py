"""Whether probabilities that are too small for float32 decide a long run, or a total at γ = 1.

The solvers take them for 0 (see `support/subnormal.py`). Given unlimited time, though, one may be
the only way out of a set of states. The tests here err on the side of refusing.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PyTree

from jaxmdp._src.kernels import Dense, Factored, Function, Kernel, Step, Table
from jaxmdp._src.kernels.graph import can_enter, fixed_point
from jaxmdp._src.support.arrays import default_float, is_float
from jaxmdp._src.support.derivatives import with_derivative
from jaxmdp._src.support.subnormal import at_least_subnormal, is_positive, is_subnormal
from jaxmdp._src.support.types import ActionMask, Flag, PerAction, PerState, StateMask, pytree

_LIKELY = 1e-25
"""Beside a move with at least this probability, one that underflowed is negligible."""


@pytree
class Underflow:
    """The moves of a policy, including those that the solvers miss."""

    kernel: Kernel
    policy: PerAction
    lost_actions: ActionMask
    """Those whose probability underflowed."""

    def has_occurred(self) -> Flag:
        return (self.lost_actions | (self.policy > 0) & _has_lost_move(self.kernel)).any()

    def spares_totals(self, recurrent: StateMask, doomed: StateMask, rewards: PerAction) -> Flag:
        """Whether episodes end as they seem to. If any state is `doomed`, all may be."""
        goes_on = self.lost_actions & (can_enter(self.kernel, ~recurrent) | (rewards != 0))
        goes_on |= self._played & _has_lost_move(self.kernel)
        return self._is_negligible(recurrent, doomed | recurrent & goes_on.any(axis=1))

    def spares_long_run(
        self, anchors: StateMask, classes: Int[Array, "S"], dead_ends: StateMask
    ) -> Flag:
        """Whether no lost move links two recurrent `classes`, which is −1 in transient states."""
        leaves = (self._played & (_support(self.kernel).crossing(classes) > 0)).any(axis=1)
        return self._is_negligible(
            anchors, dead_ends | leaves & (classes >= 0) & (anchors.sum() > 1)
        )

    def spares_optimum(self, optimal: ActionMask, values: PerState) -> Flag:
        """Whether no loop of `optimal` actions, gone round for long enough, meets a lost move."""

        def keep_looping(actions: ActionMask) -> ActionMask:
            return actions & (self.kernel.expect((~actions.any(axis=1)).astype(float)) < _LIKELY)

        has_occurred = self.has_occurred()
        moves = _support(self.kernel).crossing(jnp.arange(len(values))) > 0
        loops = fixed_point(keep_looping, optimal & moves & has_occurred)
        is_doubtful = loops & _has_lost_move(self.kernel) | (values == -jnp.inf)[:, None]
        return ~(has_occurred & is_doubtful.any())

    @property
    def _played(self) -> ActionMask:
        return (self.policy > 0) | self.lost_actions

    def _is_negligible(self, targets: StateMask, doubtful: StateMask) -> Flag:
        """Whether nothing was lost, or else every state has a likely path to the `targets`."""
        chain, is_whole = self.kernel.weighted(self.policy), ~self.has_occurred()
        arrives = fixed_point(
            lambda able: able | (chain.expect(able.astype(float)) >= _LIKELY), targets | is_whole
        )
        return (arrives & ~doubtful | is_whole).all()


def keeping_lost_moves[K](linear: Callable[..., K], kernel: Kernel, *weights: PerAction) -> K:
    """`linear(kernel, *weights)`, whose products and sums would flush subnormal numbers to 0."""
    result: Any = linear(kernel, *weights)
    if default_float() == jnp.float64:
        return result
    if isinstance(result, Function):
        return replace(result, step=partial(_merged_step, result.step))  # type: ignore[return-value]
    counts = lax.stop_gradient(linear(_support(kernel), *map(_indicator, weights)))
    kept = jax.tree.map(
        lambda x, count: at_least_subnormal(x, count > 0) if is_float(x) else x, result, counts
    )
    return with_derivative(kept, result)


def _merged_step(step: Step, params: tuple[Kernel, PerAction], *indices: Array) -> tuple:
    next_state, probability, reward = step(params, *indices)
    is_possible = step((_support(params[0]), _indicator(params[1])), *indices)[1] > 0
    kept = with_derivative(at_least_subnormal(probability, is_possible), probability)
    return next_state, kept, reward


def _indicator(probabilities: Array) -> Array:
    return is_positive(probabilities).astype(probabilities.dtype)


def _support(kernel: Kernel) -> Kernel:
    """A kernel that is positive wherever a move is possible."""
    return _map_probabilities(_indicator, kernel)


def _has_lost_move(kernel: Kernel) -> ActionMask:
    spoilt = _map_probabilities(lambda p: jnp.where(is_subnormal(p), jnp.nan, p), kernel)
    return jnp.isnan(spoilt.expect(jnp.ones(kernel.shape[0])))


def _map_probabilities(function: Callable[[Array], Array], kernel: Kernel) -> Kernel:
    def step_through(step: Step, *arguments: PyTree) -> tuple:
        next_state, probability, reward = step(*arguments)
        return next_state, function(jnp.asarray(probability, float)), reward

    def apply(part: Any) -> Any:
        if isinstance(part, Function):
            return replace(part, step=partial(step_through, part.step))
        if not is_storage(part):
            return part
        return jax.tree.map(lambda leaf: function(leaf) if is_float(leaf) else leaf, part)

    def is_storage(part: Any) -> bool:
        return isinstance(part, Dense | Table | Factored | Function)

    return jax.tree.map(apply, kernel, is_leaf=is_storage)
