"""The improvement step of policy iteration as γ → 1. It runs in float64.

Actions are ranked by the terms of the Laurent series of V: by gain, then by bias, then by the term
after (Veinott's method). Two actions tie if rounding errors in the rewards and probabilities of
their own state could make them equal. The values of other states, however large, hide nothing.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxmdp._src.average.limit import LimitingMatrix
from jaxmdp._src.bellman.operator import average
from jaxmdp._src.kernels import Kernel
from jaxmdp._src.support.arrays import take
from jaxmdp._src.support.reductions import all_of, any_of
from jaxmdp._src.support.types import (
    ActionMask,
    Actions,
    Count,
    Flag,
    PerAction,
    PerState,
    Scalar,
    pytree,
)

_GAIN, _BIAS, _TIEBREAK = range(3)
_SOLVE_ROUNDING = 4e-15
"""What a solve leaves of terms that cancel, relative to their size."""
_ARITHMETIC = 1e-13
"""What rounding may leave in a long sum, relative to its terms."""
_UNDERFLOW = 1e-290
_MOST_ROUNDS = 60
"""Each round of refinement resolves six or more digits, so this spans the range of float64."""


class Ranking(NamedTuple):
    improved: Actions
    gain: PerState
    """That of the policy before it was improved, like the bias. NaN if the ranking failed."""
    bias: PerState


class _Advantages(NamedTuple):
    table: PerAction
    noise: PerAction
    """How far rounding in the model could move each entry of the table."""
    residual: PerState
    """What is still to be solved for of the policy's own advantages, which should be 0."""
    rounds: Count
    gain: PerState
    bias: PerState
    bias_noise: PerState


@pytree
class Ranker:
    kernel: Kernel
    rewards: PerAction
    legal: ActionMask
    epsilon: Scalar
    """The relative error of the model's numbers."""

    def improve(self, actions: Actions, limit: LimitingMatrix) -> Ranking:
        """Switch wherever an action beats the policy's own. `limit` is that of `actions`."""
        type State = tuple[Count, ActionMask, Actions, _Advantages]

        def rank(state: State) -> State:
            level, tied, improved, last = state
            found = self._advantages(level, actions, limit, last)
            leads = jnp.where(tied & (found.table > found.noise), found.table, 0)
            switches = (leads.max(axis=1) > 0) & (improved == actions)
            improved = jnp.where(switches, leads.argmax(axis=1).astype(jnp.int32), improved)
            return level + 1, tied & (jnp.abs(found.table) <= found.noise), improved, found

        def goes_on(state: State) -> Flag:
            level, tied, improved, last = state
            needs_tiebreak = (level == _TIEBREAK) & any_of(tied) & all_of(improved == actions)
            return ((level <= _BIAS) | needs_tiebreak) & ~any_of(last.residual)

        # With one class, every state has the same gain, and so has every action.
        level = jnp.where(limit.classes.anchors.sum() > 1, _GAIN, _BIAS).astype(jnp.int32)
        others = self.legal & (jnp.arange(self.kernel.shape[1]) != actions[:, None])
        zeros = jnp.zeros(len(actions))
        blank = _Advantages(self.rewards, self.rewards, zeros, level, zeros, zeros, zeros)
        *_, improved, last = lax.while_loop(goes_on, rank, (level, others, actions, blank))
        return Ranking(improved, jnp.where(any_of(last.residual), jnp.nan, last.gain), last.bias)

    def _advantages(
        self, level: Count, actions: Actions, limit: LimitingMatrix, last: _Advantages
    ) -> _Advantages:
        """r + Py − y, for the term y of the series at this `level` and its rewards r.

        A float cannot hold the small differences between large values, though a chain that lingers
        among them earns those many times. So values that are equal to rounding are made exactly
        equal, and what that leaves of the policy's own advantages is solved for again. This is
        iterative refinement. Each round reshapes the rewards by a potential, which keeps the order.
        """
        epsilon, signs = self.epsilon, jnp.array([-1.0, 1.0])

        def refine(state: _Advantages) -> _Advantages:
            is_first = state.rounds == 0
            is_gain, is_bias = is_first & (level == _GAIN), is_first & (level == _BIAS)
            (mean, mean_size), (values, size) = lax.map(
                lambda pair: limit.gain_and_bias(*pair),
                (jnp.stack([state.residual, jnp.abs(state.residual)]), signs),
            )
            mean_noise = epsilon * mean_size
            values, mean = jnp.where(is_gain, mean, values), jnp.where(is_gain, 0, mean)
            # The first round also joins values that only the rounding of the model tells apart.
            variation = limit.chain.average(limit.chain.kernel.variation(values))
            blur = average(actions, state.noise) + mean_noise + epsilon * variation
            errors = epsilon * jnp.abs(values) + is_first * (blur + _SOLVE_ROUNDING * size)
            errors = jnp.where(is_gain, mean_noise, errors)
            potential = _equalize(values, errors)

            drift = self.kernel.drift(potential)
            change = drift - mean[:, None]
            noise = state.noise + epsilon * jnp.abs(drift)
            noise += _ARITHMETIC * self.kernel.variation(potential)
            noise += lax.cond(
                is_gain,
                lambda: self._class_noise(potential, jnp.where(limit.classes.recurrent, errors, 0)),
                lambda: jnp.zeros_like(noise),
            )
            noise += jnp.where(is_first & ~is_gain, mean_noise, 0)[:, None]
            residual = jnp.where(is_gain, 0, state.residual) + average(actions, change)
            # Most of the noise excuses a first residual, and the rest what refinement leaves.
            own_noise = average(actions, noise)
            residual = jnp.where(is_first & (jnp.abs(residual) <= own_noise * 7 / 8), 0, residual)
            residual = jnp.where(all_of(jnp.abs(residual) <= own_noise / 8), 0, residual)
            outputs = jax.tree.map(
                lambda new, old: jnp.where(is_bias, new, old), (mean, values, errors), state[-3:]
            )
            return _Advantages(state.table + change, noise, residual, state.rounds + 1, *outputs)

        def is_unfinished(state: _Advantages) -> Flag:
            may_improve = all_of(jnp.isfinite(state.residual)) & (state.rounds < _MOST_ROUNDS)
            return (state.rounds == 0) | (any_of(state.residual) & may_improve)

        is_tiebreak = level == _TIEBREAK
        table = jnp.where(is_tiebreak, -last.bias[:, None], (level == _BIAS) * self.rewards)
        noise = jnp.where(is_tiebreak, last.bias_noise[:, None], epsilon * jnp.abs(table))
        paid = jnp.where(is_tiebreak, -last.bias, average(actions, self.rewards))
        start = _Advantages(table, noise + _UNDERFLOW, paid, jnp.int32(0), *last[-3:])
        return lax.while_loop(is_unfinished, refine, start)

    def _class_noise(self, values: PerState, errors: PerState) -> PerAction:
        """What `errors` add to a drift. Moves between equals add none, so rare ones show."""

        def term(p: Array, there: Int[Array, "..."], here: Int[Array, "..."]) -> Array:
            error = take(errors, there) + take(errors, here)
            return p * jnp.where(take(values, there) != take(values, here), error, 0)

        states = jnp.arange(len(values), dtype=jnp.int32)
        return self.kernel.fold(term, states, states[:, None], "sum")


def _equalize(values: PerState, errors: PerState) -> PerState:
    """Give each run of `values` that overlap within their `errors` that of its most precise one."""
    order = jnp.argsort(values)
    values, errors = take(values, order), take(errors, order)
    runs = jnp.cumsum(jnp.diff(values, prepend=values[0]) > errors + jnp.roll(errors, 1))

    def highest_in_run(scores: PerState) -> PerState:
        return take(jax.ops.segment_max(scores, runs, len(runs), indices_are_sorted=True), runs)

    least_error = -highest_in_run(-errors)
    common = highest_in_run(jnp.where(errors == least_error, values, -jnp.inf))
    # One vague value can link others that clearly differ, and those keep their own.
    is_near = jnp.abs(values - common) <= errors + least_error
    return values.at[order].set(jnp.where(is_near, common, values))
