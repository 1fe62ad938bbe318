"""Transitions in two steps: an action leads to a post-decision state, and chance does the rest."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, Shaped

from jaxmdp._src.kernels.categorical import draw_one
from jaxmdp._src.kernels.enumerated import whole_units
from jaxmdp._src.kernels.kernel import SHORT_AXIS, Entries, Reduction, Sampler, Term, combine
from jaxmdp._src.kernels.product import Product
from jaxmdp._src.kernels.storage import Storage, bad_entry
from jaxmdp._src.kernels.table import Table
from jaxmdp._src.support.arrays import matmul, namespace, take
from jaxmdp._src.support.derivatives import constant
from jaxmdp._src.support.types import (
    ActionMask,
    Actions,
    Matrix,
    PerAction,
    PerState,
    pytree,
    static,
)

_MOST_ENTRIES = 2**22
"""Up to this many, short rows are listed on demand, so that a slow chain can have a sparse LU."""


@pytree
class Factored(Storage):
    """P = after @ then, except in the absorbing states.

    Differences are taken from the likeliest next state of each post-decision state. Their terms
    are then no larger than P's own by more than its width, so the size of the values never cancels.
    """

    after: Int[Array, "S A K"]
    chances: Shaped[Array, "S A K"] | None
    """None if K is 1 and that post-decision state is certain."""
    then: Product
    absorbing: PerState
    """1 in the states that stay put instead."""
    is_product: bool = static(default=False)
    """Whether P was given as `then` alone."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.after.shape[-3], self.after.shape[-2]

    @property
    def width(self) -> int:
        successors = self.shape[0] if self.then.has_overflow else math.prod(self.then.widths)
        return self.after.shape[-1] * successors

    @property
    def size(self) -> int:
        return math.prod(self.after.shape[-3:]) + self.then.size

    def describe(self) -> str:
        sizes = " × ".join(f"{columns:,}" for columns in self.then.columns)
        if self.is_product:
            return f"Kronecker {sizes}"
        through = f"{self._num_posts:,} post-decision states"
        return f"{through}, then Kronecker {sizes}" if len(self.then.columns) > 1 else through

    def expect(self, values: PerState) -> PerAction:
        means = self._mean(lax.optimization_barrier(self.then.expect(values)))
        return self._unless_absorbing(means, values[:, None])

    def push(self, mass: PerAction) -> PerState:
        moving = self._unless_absorbing(mass, 0)
        moved = self.then.push(self._spread(jnp.multiply, moving))
        return moved + jnp.where(self.absorbing > 0, mass.sum(axis=1), 0)

    def row_sums(self) -> PerAction:
        return lax.stop_gradient(self).expect(jnp.ones(self.shape[0]))

    def drift(self, values: PerState) -> PerAction:
        return self._expect_change(jnp.positive, values)

    def variation(self, values: PerState) -> PerAction:
        return self._expect_change(jnp.abs, values)

    def _expect_change(self, size: Callable[[Array], Array], values: PerState) -> PerAction:
        modes, rest = self.then.around_modes(lambda p, x, y: p * size(x - y), values)
        sums = self._fold(
            lambda p, u, here: p * (size(take(modes, u) - here) + take(rest, u)), values[:, None]
        )
        return self._unless_absorbing(sums, 0)

    def crossing(self, labels: Shaped[Array, "S"]) -> PerAction:
        def differs(p: Array, there: Array, here: Array) -> Array:
            return jnp.where(there != here, p, 0)

        def both(p: Array, onward: Array, *_: Array) -> Array:
            return jnp.where(p > 0, onward, 0) + jnp.where(onward > 0, p, 0)

        modes, rest = self.then.around_modes(differs, labels, both)
        sums = self._fold(
            lambda p, u, here: differs(p, take(modes, u), here) + both(p, take(rest, u)),
            labels[:, None],
        )
        return self._unless_absorbing(sums, 0)

    def net_inflow(self, weights: PerAction, mass: PerState) -> PerState:
        whole, flows = whole_units(mass), self._unless_absorbing(weights * mass[:, None], 0)
        parts = lambda p, flow: whole(p * flow), lambda p, flow: p * flow - whole(p * flow)
        units, rest = self.then.push_exactly(whole, *(self._spread(part, flows) for part in parts))
        sent = [self._fold(lambda p, _, flow, f=part: f(p, flow), flows).sum(1) for part in parts]
        return (units - sent[0]) + (rest - sent[1])

    def best_successor(self, scores: Int[Array, "S"]) -> Int[Array, "S A"]:
        best = self.then.best_successor(scores)
        found = self._fold(
            lambda p, u, _: jnp.where(p > 0, take(best, u), 0), scores[:, None], "max"
        )
        return self._unless_absorbing(found, scores[:, None])

    def fold(
        self, term: Term, there: Shaped[Array, "S"], here: Shaped[Array, "S #A"], how: Reduction
    ) -> Shaped[Array, "S A"]:
        if self.then.has_overflow:
            return super().fold(term, there, here, how)

        def column(index: Array | int) -> Array:
            states, chances = self.then.outcome(index)
            ends = take(there, states)
            return self._fold(
                lambda p, u, x: term(p * take(chances, u), take(ends, u), x), here, how
            )

        count = math.prod(self.then.widths)
        total = lax.fori_loop(
            1, count, lambda k, total: combine([total, column(k)], how), column(0)
        )
        return self._unless_absorbing(total, term(jnp.ones(self.shape), there[:, None], here))

    @property
    def has_entries(self) -> bool:
        is_short = self.width <= SHORT_AXIS and not self.then.has_overflow
        return is_short and math.prod(self.shape) * self.width <= _MOST_ENTRIES

    def entries(self) -> Entries | None:
        if not self.has_entries:
            return None
        outcomes = jax.vmap(self.then.outcome, out_axes=1)(jnp.arange(math.prod(self.then.widths)))
        states, chances = (take(table, self.after) for table in outcomes)
        chances *= self.lottery.probabilities[..., None]
        table = Table(states.reshape(*self.shape, -1), chances.reshape(*self.shape, -1))
        moves = jnp.broadcast_to(self.absorbing[:, None] == 0, self.shape)
        return jax.jit(Table.settle)(table, jnp.ones(self.shape), moves).entries()

    def mix(self, weights: PerAction) -> Matrix:
        identity, rows = jnp.eye(self.shape[0]), self.then.matrix()
        if self.after.shape[1:] == (1, 1):
            moves = weights * self.lottery.probabilities[:, 0] * take(rows, self.after[:, 0, 0])
        else:
            states = jnp.arange(self.shape[0])[:, None, None]
            shares = jnp.zeros((self.shape[0], len(rows))).at[states, self.after]
            moves = matmul(shares.add(weights[..., None] * self.lottery.probabilities), rows)
        return self._unless_absorbing(moves, identity * weights.sum(axis=1, keepdims=True))

    def select(self, actions: Actions) -> Factored:
        def chosen(table: Array) -> Array:
            return jnp.take_along_axis(table, actions[:, None, None], 1, mode="clip")

        # Without the barrier XLA repeats this gather inside every product.
        after, chances = lax.optimization_barrier(jax.tree.map(chosen, (self.after, self.chances)))
        return Factored(after, chances, self.then, self.absorbing)

    def merge(self, weights: PerAction) -> Factored:
        lottery = self.lottery.merge(weights)
        return Factored(lottery.next_states, lottery.probabilities, self.then, self.absorbing)

    def sampler(self, payoffs: Any) -> Sampler:
        first, second = self.lottery.sampler(None), self.then.sampler()

        def sample(bits: Array, states: Array, actions: Array) -> tuple[Array, None]:
            drawn = second(bits, first(bits, states, actions)[0])
            return jnp.where(take(self.absorbing, states) > 0, states, drawn), None

        return sample

    def draw(self, bits: Array, state: Array, action: Array, payoffs: Any) -> tuple[Array, None]:
        entry = 0 if self.chances is None else draw_one(bits, self.chances[state, action])
        drawn = self.then.draw(bits, self.after[state, action, entry])
        return jnp.where(self.absorbing[state] > 0, state, drawn), None

    def audit(self) -> tuple[PerAction, ActionMask]:
        xp, lottery, stays = namespace(self), self.lottery, self.absorbing[:, None] > 0
        totals, sound = lottery.audit(self._num_posts)
        total, is_distribution = self.then.audit()
        if xp is jnp or not is_distribution.all():
            reached = xp.asarray(is_distribution)[self.after.clip(0, self._num_posts - 1)]
            sound &= (reached | (lottery.probabilities == 0)).all(axis=-1)
        # The model spoils the derivatives of bad input through these totals.
        return xp.where(stays, 1, totals + (total - constant(total))), sound | stays

    def fault(self, state: int, action: int) -> str | None:
        posts, chances = self.lottery.row(state, action)
        if fault := bad_entry(posts, chances, self._num_posts, "post-decision state"):
            return fault
        rows = np.unravel_index(posts[chances > 0], self.then.rows)
        for i, (used, (totals, sound)) in enumerate(zip(rows, self.then.audits(), strict=True)):
            if sound[used].all() or (factor := self.then.factors[i]) is None:
                continue
            row = int(used[sound[used].argmin()])
            name = f"Kronecker factor {i}" if self.is_product or len(rows) > 1 else "`then`"
            fault = bad_entry(*factor.row(row, 0), self.then.columns[i], "column") or (
                f"sum to {totals[row, 0]:.10g}, not 1. Divide the row by its sum, or transpose "
                "the matrix if its columns are the distributions"
            )
            return f"use row {row} of {name}, whose entries {fault}"
        return None

    def cleaned(self) -> Factored:
        chances = None if self.chances is None else self.lottery.cleaned().probabilities
        then = self.then.cleaned()
        is_same = chances is self.chances and then is self.then
        return self if is_same else replace(self, chances=chances, then=then)

    def settle(self, totals: PerAction, keep: ActionMask) -> Factored:
        xp, lottery = namespace(self, keep), self.lottery.settle(totals, keep, self._num_posts)
        chances = None if self.chances is None else lottery.probabilities
        absorbing = xp.maximum(self.absorbing, ~keep.any(axis=1))
        return Factored(
            lottery.next_states, chances, self.then.settle(), absorbing, self.is_product
        )

    @property
    def _num_posts(self) -> int:
        return math.prod(self.then.rows)

    @property
    def lottery(self) -> Table:
        if self.chances is not None:
            return Table(self.after, self.chances)
        xp: Any = np if isinstance(self.after, np.ndarray) else jnp
        return Table(self.after, xp.broadcast_to(xp.ones(()), self.after.shape))

    def _fold(self, term: Term, here: Shaped[Array, "S #A"], how: Reduction = "sum") -> Array:
        """Reduce `term(chance, post-decision state, here)` over each lottery."""
        if self.chances is None:
            return term(1.0, self.after[..., 0], here)
        return getattr(term(self.chances, self.after, here[..., None]), how)(axis=-1)

    def _mean(self, values: Shaped[Array, "U"]) -> PerAction:
        if self.chances is None:
            return take(values, self.after[..., 0])
        return self.lottery.expect(values)

    def _spread(self, term: Term, here: PerAction) -> Shaped[Array, "U"]:
        return self.lottery.spread(term, here, jnp.zeros(self._num_posts, here.dtype))

    def _unless_absorbing(self, moved: Array, stayed: Array | int) -> Array:
        return jnp.where(self.absorbing[:, None] > 0, stayed, moved)
