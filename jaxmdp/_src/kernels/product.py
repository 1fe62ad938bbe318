"""A Kronecker product of stochastic matrices, applied one factor at a time.

A vector is reshaped to have an axis for each factor, and each factor acts along its own. A factor
is a one-action `Dense` or `Table`, which need not be square.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from jaxmdp._src.kernels.categorical import rehashed
from jaxmdp._src.kernels.dense import Dense
from jaxmdp._src.kernels.kernel import Reduction, Term
from jaxmdp._src.kernels.table import Table
from jaxmdp._src.support.arrays import matmul, namespace
from jaxmdp._src.support.derivatives import constant
from jaxmdp._src.support.probabilities import row_tolerance
from jaxmdp._src.support.types import PerState, pytree, static

type Factor = Dense | Table
type PerRow = Float[Array, "U"]


class Stage(NamedTuple):
    """One factor, between the axes before it and those after it. All its vectors are flat."""

    factor: Factor
    before: int
    columns: int
    behind: int

    def expect(self, values: Array) -> Array:
        if isinstance(self.factor, Dense):
            return self._multiply(self.factor.probabilities[:, 0], values)
        return self.fold(lambda p, there, _: p * there, values)

    def push(self, mass: Array) -> Array:
        if isinstance(self.factor, Dense):
            return self._multiply(self.factor.probabilities[:, 0].T, mass)
        return self.spread(jnp.multiply, mass)

    def fold(
        self, term: Term, there: Array, here: Array | None = None, how: Reduction = "sum"
    ) -> Array:
        here = self.at_mode(there) if here is None else here
        return self._along(lambda x, y: self.factor.fold(term, x, y[:, None], how), there, here)

    def spread(self, term: Term, here: Array) -> Array:
        zeros = jnp.zeros(self.columns, here.dtype)
        return self._along(lambda x: self.factor.spread(term, x[:, None], zeros), here)

    def at_mode(self, values: Array) -> Array:
        """The entry of `values` at each row's likeliest column."""
        return jnp.take(self._shaped(values), self._modes(), axis=1, mode="clip").ravel()

    def to_mode(self, mass: Array) -> Array:
        """The transpose of `at_mode`."""
        zeros = jnp.zeros((self.before, self.columns, self.behind), mass.dtype)
        return zeros.at[:, self._modes()].add(self._shaped(mass)).ravel()

    def _modes(self) -> Int[Array, "N"]:
        factor, columns = lax.stop_gradient(self.factor), jnp.arange(self.columns, dtype=jnp.int32)
        peaks = factor.fold(lambda p, *_: p, columns, jnp.zeros(factor.shape), "max")
        return factor.fold(lambda p, there, peak: there * (p == peak), columns, peaks, "max")[:, 0]

    def _shaped(self, vector: Array) -> Array:
        return vector.reshape(self.before, -1, self.behind)

    def _along(self, function: Callable[..., Array], *vectors: Array) -> Array:
        return jax.vmap(jax.vmap(function, 1, 1))(*map(self._shaped, vectors)).ravel()

    def _multiply(self, matrix: Array, vector: Array) -> Array:
        if self.before == self.behind == 1:
            return matmul(matrix, vector)
        if self.behind == 1:
            return matmul(vector.reshape(self.before, -1), matrix.T).ravel()
        return matmul(matrix, self._shaped(vector)).ravel()


@pytree
class Product:
    """A matrix from U rows to S states. The last factor's index varies fastest, as in `np.kron`."""

    factors: tuple[Factor | None, ...]
    """None is an identity."""
    columns: tuple[int, ...] = static()

    @property
    def rows(self) -> tuple[int, ...]:
        return tuple(n if factor is None else factor.shape[0] for factor, n in self._pairs())

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(1 if factor is None else factor.width for factor in self.factors)

    @property
    def has_overflow(self) -> bool:
        return any(isinstance(factor, Table) and factor.overflow for factor in self.factors)

    @property
    def size(self) -> int:
        return sum(stage.before * stage.factor.size * stage.behind for stage in self.stages())

    def stages(self) -> list[Stage]:
        """In the order in which mass passes through them."""
        return [
            Stage(factor, math.prod(self.columns[:i]), columns, math.prod(self.rows[i + 1 :]))
            for i, (factor, columns) in enumerate(self._pairs())
            if factor is not None
        ]

    def expect(self, values: PerState) -> PerRow:
        return reduce(lambda x, stage: stage.expect(x), reversed(self.stages()), values)

    def matrix(self) -> Float[Array, "U S"]:
        [factor, *others] = self.factors
        if isinstance(factor, Dense) and not others:
            return factor.probabilities[:, 0]
        return jax.vmap(self.expect, 1, 1)(jnp.eye(math.prod(self.columns)))

    def push(self, mass: PerRow) -> PerState:
        return reduce(lambda x, stage: stage.push(x), self.stages(), mass)

    def around_modes(
        self, term: Term, values: Shaped[Array, "S"], carry: Term | None = None
    ) -> tuple[Shaped[Array, "U"], PerRow]:
        """`values` at each row's likeliest state, and the sum of `term` over the moves from there.

        A move is made one axis at a time. The sums along the earlier axes are averaged over each
        later one, or else folded with `carry`.
        """
        sums = None
        for stage in reversed(self.stages()):
            there, values = values, stage.at_mode(values)
            own = stage.fold(term, there, values)
            if sums is not None:
                own += stage.expect(sums) if carry is None else stage.fold(carry, sums)
            sums = own
        # Or XLA would compute an entry again each time that it is looked up.
        return lax.optimization_barrier((values, jnp.zeros(len(values)) if sums is None else sums))

    def push_exactly(
        self, whole: Callable[[Array], Array], units: PerRow, rest: PerRow
    ) -> tuple[PerState, PerState]:
        """`push` for a mass of `whole` units and a small rest, of which rounding loses nothing."""

        def rounded(p: Array, mass: Array) -> Array:
            return whole(p * mass)

        def remainder(p: Array, mass: Array) -> Array:
            return p * mass - whole(p * mass)

        for stage in self.stages():
            unused, lost = jnp.zeros(stage.before * stage.columns * stage.behind), units
            for part in (rounded, remainder):
                lost -= stage.fold(lambda p, _, mass, part=part: part(p, mass), unused, units)
            rest = stage.push(rest) + stage.spread(remainder, units) + stage.to_mode(lost)
            units = stage.spread(rounded, units)
        return units, rest

    def best_successor(self, scores: Int[Array, "S"]) -> Int[Array, "U"]:
        for stage in reversed(self.stages()):
            scores = stage.fold(lambda p, there, _: jnp.where(p > 0, there, 0), scores, how="max")
        return scores

    def outcome(self, index: Int[Array, ""] | int) -> tuple[Int[Array, "U"], PerRow]:
        """The next state and probability of one entry of every row, if there is no overflow."""
        states, chances = jnp.zeros(1, jnp.int32), jnp.ones(1)
        entries = jnp.unravel_index(index, self.widths)
        for (factor, columns), k in zip(self._pairs(), entries, strict=True):
            if factor is None:
                column, chance = jnp.arange(columns), jnp.ones(columns)
            else:
                chance = factor.probabilities[:, 0, k]
                is_dense = isinstance(factor, Dense)
                column = jnp.full(len(chance), k) if is_dense else factor.next_states[:, 0, k]  # type: ignore[union-attr]
            states = (states[:, None] * columns + column[None].astype(jnp.int32)).ravel()
            chances = jnp.outer(chances, chance).ravel()
        return states, chances

    def sampler(self) -> Callable[[UInt32[Array, "N"], Int[Array, "N"]], Int[Array, "N"]]:
        """(random bits, rows) -> next states. Each factor draws with bits of its own."""
        return partial(self._sample, [factor and factor.sampler(None) for factor in self.factors])

    def draw(self, bits: UInt32[Array, ""], row: Int[Array, ""]) -> Int[Array, ""]:
        """One next state, from one row of each factor."""
        draws = [factor and partial(factor.draw, payoffs=None) for factor in self.factors]
        return self._sample(draws, bits, row)

    def _sample(self, draws: list, bits: Array, rows: Array) -> Array:
        states, indices = jnp.zeros_like(rows), jnp.unravel_index(rows, self.rows)
        for draw, columns, index in zip(draws, self.columns, indices, strict=True):
            if draw is not None:
                bits = rehashed(bits)
                index = draw(bits, index, jnp.zeros_like(index))[0]
            states = states * columns + index.astype(rows.dtype)
        return states

    def audits(self) -> Iterator[tuple[Float[Array, "N 1"], Bool[Array, "N 1"]]]:
        """For each factor, the sums of its rows and which of them are distributions."""
        for factor, columns in self._pairs():
            if factor is None:
                yield np.ones((columns, 1)), np.ones((columns, 1), bool)  # type: ignore[misc]
                continue
            totals, sound = factor.audit(columns) if isinstance(factor, Table) else factor.audit()
            tolerance = row_tolerance(factor.width, factor.row_lengths())
            yield totals, sound & (abs(totals - 1) <= tolerance)

    def audit(self) -> tuple[Any, Bool[Any, "U"]]:
        """The sum of all the entries that are numbers, and which rows are distributions."""
        xp, (totals, sound) = namespace(self), zip(*self.audits(), strict=True)
        total = sum(xp.where(xp.isfinite(sums), sums, 0).sum() for sums in totals)
        return total, reduce(
            lambda left, right: (left[:, None] & right.T).ravel(), sound, np.ones(1, bool)
        )

    def cleaned(self) -> Product:
        factors = tuple(factor and factor.cleaned() for factor in self.factors)
        return self if factors == self.factors else replace(self, factors=factors)

    def settle(self) -> Product:
        """Divide each factor's rows by their sums, and replace those that are not distributions."""
        factors = [
            factor and factor.settle(constant(totals), sound, columns)
            for (factor, columns), (totals, sound) in zip(self._pairs(), self.audits(), strict=True)
        ]
        return replace(self, factors=tuple(factors))

    def _pairs(self) -> Iterator[tuple[Factor | None, int]]:
        return zip(self.factors, self.columns, strict=True)
