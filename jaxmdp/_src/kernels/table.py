"""Sparse transitions: K successors for each state and action, plus the overflow of longer rows."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import optimization_barrier
from jaxtyping import Array, Float, Int, Shaped

from jaxmdp._src.kernels.categorical import Categorical, bisect, draw_one, to_level, to_units
from jaxmdp._src.kernels.dense import mean_payoffs, weighted_payoffs
from jaxmdp._src.kernels.enumerated import Enumerated
from jaxmdp._src.kernels.kernel import (
    SHORT_AXIS,
    Entries,
    Reduction,
    Sampler,
    Term,
    combine,
)
from jaxmdp._src.kernels.storage import Storage
from jaxmdp._src.support.arrays import divide_rows, namespace, sum_rows, take
from jaxmdp._src.support.probabilities import clean_probabilities, is_clean
from jaxmdp._src.support.types import (
    ActionMask,
    Actions,
    Matrix,
    PerAction,
    PerState,
    StateMask,
    pytree,
)

Payoffs = tuple[Float[Array, "S A K"], Float[Array, "E"] | None]
"""A reward for each entry of a table, and for each entry of its overflow."""

_UNCHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


@pytree
class Overflow:
    """The entries that do not fit the table, sorted by their row s·A + a."""

    rows: Int[Array, "E"]
    next_states: Int[Array, "E"]
    probabilities: Float[Array, "E"]


@pytree
class Table(Enumerated, Storage):
    """It may hold only a block of a model's states, while its successors range over them all."""

    next_states: Int[Array, "S A K"]
    probabilities: Float[Array, "S A K"]
    overflow: Overflow | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.probabilities.shape[-3], self.probabilities.shape[-2]

    @property
    def width(self) -> int:
        return self.probabilities.shape[-1]

    def absorbing_states(self) -> StateMask:
        stays = self.next_states[:, 0, 0] == jnp.arange(self.shape[0], dtype=jnp.int32)
        return stays & (self.probabilities[:, 0, 0] == 1)

    def sole_successors(self) -> Int[Array, "S A"] | None:
        return self.next_states[..., 0] if self.width == 1 and self.overflow is None else None

    def entries(self) -> Entries:
        xp = np if isinstance(self.probabilities, np.ndarray) else jnp
        rows = xp.arange(self.size, dtype=np.int32) // self.width
        extra: Any = self.overflow or Overflow(None, None, None)  # type: ignore[arg-type]
        return (
            _join(rows, extra.rows),
            _join(self.next_states, extra.next_states),
            _join(self.probabilities, extra.probabilities),
        )

    def fold(
        self, term: Term, there: Shaped[Array, "S"], here: Shaped[Array, "S #A"], how: Reduction
    ) -> Shaped[Array, "S A"]:
        def column(k: Array | int) -> Array:
            probabilities, next_states = (
                lax.dynamic_index_in_dim(table, k, -1, keepdims=False, allow_negative_indices=False)
                for table in (self.probabilities, self.next_states)
            )
            return term(probabilities, take(there, next_states), here)

        def add_columns(result: Array, first: Array) -> tuple[Array, None]:
            return combine([result, *(column(first + k) for k in range(SHORT_AXIS))], how), None

        # Written out column by column, the gathers fuse with the sum, which is four times faster.
        leading = (self.width - 1) % SHORT_AXIS + 1
        result = combine([column(k) for k in range(leading)], how)
        if leading < self.width:
            firsts = jnp.arange(leading, self.width, SHORT_AXIS, dtype=jnp.int32)
            result = lax.scan(add_columns, result, firsts)[0]
        if self.shape[1] > 1:
            # Or XLA repeats the gathers in each reduction over actions that follows.
            result = optimization_barrier(result)
        if (extra := self.overflow) is None:
            return result
        terms = term(extra.probabilities, take(there, extra.next_states), self._at_overflow(here))
        slots = result.ravel().at[extra.rows]
        return (slots.add if how == "sum" else slots.max)(terms, **_UNCHECKED).reshape(self.shape)

    def spread(self, term: Term, here: PerAction, onto: PerState) -> PerState:
        terms = term(self.probabilities, here[..., None])
        totals = onto.at[self.next_states].add(terms, **_UNCHECKED)
        if (extra := self.overflow) is None:
            return totals
        terms = term(extra.probabilities, self._at_overflow(here))
        return totals.at[extra.next_states].add(terms, **_UNCHECKED)

    def select(self, actions: Actions) -> "Table":
        num_states, num_actions = self.shape
        rows = jnp.arange(num_states, dtype=jnp.int32) * num_actions + actions
        # Without the barrier XLA repeats this gather inside every product.
        next_states, probabilities = optimization_barrier(
            [
                take(table.reshape(-1, self.width), rows)[:, None]
                for table in (self.next_states, self.probabilities)
            ]
        )
        if (extra := self.overflow) is not None:
            states = extra.rows // num_actions
            chosen = jnp.where(take(rows, states) == extra.rows, extra.probabilities, 0)
            extra = Overflow(states, extra.next_states, chosen)
        return Table(next_states, probabilities, extra)

    def merge(self, weights: PerAction) -> "Table":
        shape = self.shape[0], 1, -1
        if (extra := self.overflow) is not None:
            weighted = self._at_overflow(weights) * extra.probabilities
            extra = Overflow(extra.rows // self.shape[1], extra.next_states, weighted)
        probabilities = weights[..., None] * self.probabilities
        return Table(self.next_states.reshape(shape), probabilities.reshape(shape), extra)

    def mix(self, weights: PerAction) -> Matrix:
        num_states, num_actions = self.shape
        states = jnp.arange(num_states, dtype=jnp.int32)[:, None, None]
        matrix = jnp.zeros((num_states, num_states), weights.dtype)
        matrix = matrix.at[states, self.next_states].add(weights[..., None] * self.probabilities)
        if (extra := self.overflow) is None:
            return matrix
        terms = self._at_overflow(weights) * extra.probabilities
        return matrix.at[extra.rows // num_actions, extra.next_states].add(terms)

    def audit(self, num_states: int | None = None) -> tuple[PerAction, ActionMask]:
        limit = num_states or self.shape[0]

        def faults(part: Table | Overflow) -> Any:
            unknown = (part.next_states < 0) | (part.next_states >= limit)
            return ~(part.probabilities >= 0) | (unknown & (part.probabilities != 0))

        # Three reductions clear most concrete tables sooner than a test of each entry.
        is_plain = namespace(self) is np and (
            self.probabilities.min() >= 0
            and 0 <= self.next_states.min() <= self.next_states.max() < limit
        )
        sound: Any = np.ones(self.shape, bool) if is_plain else sum_rows(faults(self)) == 0
        totals = sum_rows(self.probabilities)
        if (extra := self.overflow) is None:
            return totals, sound
        extra_faults = self._sum_overflow(faults(extra).astype(totals.dtype))
        return totals + self._sum_overflow(extra.probabilities), sound & (extra_faults == 0)

    def describe(self) -> str:
        if self.overflow is None:
            return f"sparse of width {self.width}"
        return f"sparse with {self.size + self.overflow.rows.shape[-1]:,} entries"

    def cleaned(self) -> Table:
        def clean(part: Any) -> Any:
            if is_clean(part.probabilities):
                return part
            return replace(part, probabilities=clean_probabilities(part.probabilities, self.width))

        table, extra = clean(self), self.overflow and clean(self.overflow)
        return table if extra is self.overflow else replace(table, overflow=extra)

    def row_lengths(self) -> Int[Array, "S A"]:
        lengths = (self.probabilities != 0).sum(axis=-1)
        if self.overflow is None:
            return lengths
        return lengths + self._sum_overflow((self.overflow.probabilities != 0) * 1.0)

    def row(self, state: int, action: int) -> tuple[np.ndarray, np.ndarray]:
        next_states = np.asarray(self.next_states)[state, action]
        probabilities = np.asarray(self.probabilities)[state, action]
        if (extra := self.overflow) is not None:
            here = np.asarray(extra.rows) == state * self.shape[1] + action
            next_states = np.append(next_states, np.asarray(extra.next_states)[here])
            probabilities = np.append(probabilities, np.asarray(extra.probabilities)[here])
        return next_states, probabilities

    def settle(self, totals: PerAction, keep: ActionMask, columns: int | None = None) -> "Table":
        columns = columns or self.shape[0]
        states = np.arange(self.shape[0], dtype=np.int32) % columns
        table = self.settle_block(totals, keep, states, columns)
        if (extra := self.overflow) is None:
            return table
        xp = namespace(self, keep)
        kept = xp.asarray(keep).ravel()[extra.rows]
        divisors = xp.where(kept, xp.asarray(totals).ravel()[extra.rows], 1)
        probabilities = xp.where(kept, extra.probabilities, 0) / divisors
        overflow = Overflow(extra.rows, extra.next_states, probabilities)
        return Table(table.next_states, table.probabilities, overflow)

    def settle_block(
        self, totals: PerAction, keep: ActionMask, states: Any, num_states: int
    ) -> "Table":
        """`settle` without the overflow, for rows that belong to `states`."""
        xp = namespace(self, keep, states)
        scaled = divide_rows(self.probabilities, xp.where(keep, totals, 1))
        stay = (np.arange(self.width) == 0).astype(scaled.dtype)
        # Padding of probability zero may name any successor, such as −1.
        xi = namespace(self.next_states, keep, states)
        known = xi.clip(self.next_states, 0, num_states - 1).astype(np.int32, copy=False)
        if xp is np and keep.all():
            return Table(known, scaled)
        return Table(
            xi.where(keep[..., None], known, states[:, None, None]),
            xp.where(keep[..., None], scaled, stay),
        )

    def mean_reward(self, payoffs: Payoffs) -> PerAction:
        means = mean_payoffs(self.probabilities, payoffs[0])
        if self.overflow is None or payoffs[1] is None:
            return means
        return means + self._sum_overflow(weighted_payoffs(self.overflow.probabilities, payoffs[1]))

    def block(self, states: Int[Array, "N"]) -> "Table":
        if (extra := self.overflow) is not None:
            rows, count = extra.rows - states[0] * self.shape[1], len(states) * self.shape[1]
            inside = jnp.where((rows >= 0) & (rows < count), extra.probabilities, 0)
            extra = Overflow(jnp.clip(rows, 0, count - 1), extra.next_states, inside)
        return Table(take(self.next_states, states), take(self.probabilities, states), extra)

    def draw(self, bits: Array, state: Array, action: Array, payoffs: Any) -> tuple[Array, Any]:
        chances = lax.stop_gradient(self.probabilities[state, action])
        entry = state, action, draw_one(bits, chances)
        drawn, paid = self.next_states[entry], None if payoffs is None else payoffs[0][entry]
        if (extra := lax.stop_gradient(self.overflow)) is None:
            return drawn, paid
        row = state * self.shape[1] + action
        first, end = jnp.searchsorted(extra.rows, jnp.stack([row, row + 1]))

        def walk(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            index, passed, last_possible = carry
            units = to_units(extra.probabilities[index])
            return index + 1, passed + units, jnp.where(units > 0, index, last_possible)

        start = first, to_units(chances).sum(dtype=jnp.uint32), jnp.full_like(first, -1)
        index = lax.while_loop(lambda at: (at[0] < end) & (at[1] <= to_level(bits)), walk, start)[2]
        if paid is not None:
            paid = jnp.where(index < 0, paid, payoffs[1][index])
        return jnp.where(index < 0, drawn, extra.next_states[index]), paid

    def sampler(self, payoffs: Payoffs | None) -> Sampler:
        draw = self._entry_sampler()
        extra = self.overflow
        next_states = _join(self.next_states, None if extra is None else extra.next_states)
        rewards = None if payoffs is None else _join(*payoffs)

        def sample(bits: Array, states: Array, actions: Array) -> tuple[Array, Array | None]:
            entries = draw(bits, states * self.shape[1] + actions)
            return take(next_states, entries), None if rewards is None else take(rewards, entries)

        return sample

    def _entry_sampler(self) -> Any:
        """(bits, rows) -> an index into the flattened table followed by the overflow."""
        probabilities = lax.stop_gradient(self.probabilities).reshape(-1, self.width)
        table = Categorical.of_rows(probabilities)

        def from_table(bits: Array, rows: Array) -> Array:
            return rows * self.width + table.draw(bits, rows)

        if (extra := self.overflow) is None:
            return from_table

        # A running sum that wraps around is still exact in differences.
        units = to_units(lax.stop_gradient(extra.probabilities))
        running = jnp.concatenate([jnp.zeros(1, jnp.uint32), jnp.cumsum(units, dtype=jnp.uint32)])
        starts = jnp.searchsorted(extra.rows, jnp.arange(len(probabilities) + 1, dtype=jnp.int32))
        thresholds = running[1:] - running[starts[extra.rows]]
        in_table = to_units(probabilities).sum(axis=-1, dtype=jnp.uint32)
        in_overflow = jnp.diff(running[starts])

        def from_either(bits: Array, rows: Array) -> Array:
            level, first, last = to_level(bits), starts[rows], starts[rows + 1] - 1
            beyond = (level >= in_table[rows]) & (in_overflow[rows] > 0)
            level = jnp.minimum(level - in_table[rows], in_overflow[rows] - 1)
            entry = bisect(thresholds, first, last, level, len(units))
            return jnp.where(beyond, probabilities.size + entry, from_table(bits, rows))

        return from_either

    def _at_overflow(self, here: Shaped[Array, "S #A"]) -> Shaped[Array, "E"]:
        assert self.overflow is not None
        return take(jnp.broadcast_to(here, self.shape).ravel(), self.overflow.rows)

    def _sum_overflow(self, terms: Float[Array, "E"]) -> PerAction:
        assert self.overflow is not None
        rows, count = self.overflow.rows, self.shape[0] * self.shape[1]
        if namespace(rows, terms) is np:
            return np.bincount(rows, terms, count).reshape(self.shape)  # type: ignore[return-value]
        return jnp.zeros(count, terms.dtype).at[rows].add(terms).reshape(self.shape)


def _join(table: Shaped[Array, "S A K"], overflow: Shaped[Array, "E"] | None) -> Array:
    if overflow is None:
        return table.ravel()
    xp = np if isinstance(table, np.ndarray) and isinstance(overflow, np.ndarray) else jnp
    return xp.concatenate([table.ravel(), overflow])
