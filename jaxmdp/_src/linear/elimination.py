"""Sparse elimination without subtraction, one strong component at a time, in scalar code.

It takes the states in the order of `Components`. That leaves little fill where a component is a few
loops, as in a protocol with retries, and much on a mesh, where it soon gives up. As in
`solvers/gth.py` each pivot is the sum of what leaves a state, so every entry is accurate.
"""

from collections.abc import Callable

import jax.numpy as jnp

from jaxmdp._src.kernels.components import Graph
from jaxmdp._src.linear import tuning
from jaxmdp._src.support.scalar_code import ZERO, Cells, Index, Memory
from jaxmdp._src.support.types import Flag, Scalar


class Elimination:
    """Solves x = b + Mx, where each row of M lacks `leak` of 1. All indices are places.

    `graph` holds M off its diagonal, and `span` gives the edges of a place's row.
    """

    def __init__(
        self,
        memory: Memory,
        graph: Graph,
        span: Callable[[Index], tuple[Index, Index]],
        leak: Scalar,
        size: int,
    ) -> None:
        self.memory, self.graph, self.span, self.leak = memory, graph, span, leak
        # A component that needs more room for its factors has the separators of a mesh.
        self.size, self.room = size, len(graph.targets) + size + tuning.SPARE_FILL
        self.pivots, self.exits, self.row = (memory.cells(jnp.zeros(size + 1)) for _ in range(3))
        self.lowers, self.uppers, self.pattern, self.columns = (
            memory.cells(jnp.zeros(n, jnp.uint32)) for n in [size + 1] * 3 + [self.room + size]
        )
        self.weights = memory.cells(jnp.zeros(self.room + size))

    def over_edges[T](self, place: Index, step: Callable[[Index, Scalar, T], T], state: T) -> T:
        targets, chances = self.graph.targets, self.graph.chances
        return self.memory.loop(
            *self.span(place),
            lambda e, x: step(self.memory.read(targets, e), self.memory.read(chances, e), x),
            state,
        )

    def _over_lower[T](self, place: Index, step: Callable[[Index, Scalar, T], T], state: T) -> T:
        return self._over(self.lowers[place], self.uppers[place], step, state)

    def _over_upper[T](self, place: Index, step: Callable[[Index, Scalar, T], T], state: T) -> T:
        return self._over(self.uppers[place], self.lowers[place + 1], step, state)

    def _over[T](self, start: Index, stop: Index, step: Callable[..., T], state: T) -> T:
        return self.memory.loop(
            start, stop, lambda f, x: step(self.columns[f], self.weights[f], x), state
        )

    def factor(self, first: Index, end: Index) -> Flag:
        """Row by row (Doolittle's order). It says whether it finished within its budget."""
        row, pattern, last = self.row, self.pattern, self.size

        def eliminate(state: tuple) -> tuple:
            place, stored, work = state

            def add(column: Index, amount: Scalar, counts: tuple[Index, Index]) -> tuple:
                """The row's earlier columns are listed from the front, the later from the back."""
                earlier, later = counts
                old = row[column]
                row[column] = old + amount
                is_new = (old == 0) & (amount != 0) & (column != place)
                is_earlier = column < place
                pattern[jnp.where(is_earlier, earlier, last - later)] = column
                return earlier + (is_new & is_earlier), later + (is_new & ~is_earlier)

            def start(column: Index, chance: Scalar, carry: tuple) -> tuple:
                is_inside = column >= first
                counts = add(column, jnp.where(is_inside, chance, 0), carry[0])
                return counts, carry[1] + jnp.where(is_inside, 0, chance)

            def clear_earliest(carry: tuple) -> tuple:
                (earlier, later), leaving, stored, work = carry

                def least(slot: Index, best: tuple[Index, Index]) -> tuple[Index, Index]:
                    column = pattern[slot]
                    return jnp.minimum(column, best[0]), jnp.where(column < best[0], slot, best[1])

                column, slot = self.memory.loop(0, earlier, least, (place, ZERO))
                pattern[slot] = pattern[earlier - 1]
                share = row[column] / self.pivots[column]
                row[column], self.columns[stored], self.weights[stored] = 0, column, share
                counts = self._over_upper(
                    column, lambda j, weight, n: add(j, share * weight, n), (earlier - 1, later)
                )
                work += earlier + self.lowers[column + 1] - self.uppers[column]
                return counts, leaving + share * self.exits[column], stored + 1, work

            counts, leaving = self.over_edges(place, start, ((ZERO, ZERO), self.leak))
            (_, later), leaving, stored, work = self.memory.repeat(
                lambda carry: carry[0][0] > 0, clear_earliest, (counts, leaving, stored, work)
            )

            def keep(k: Index, pivot: Scalar) -> Scalar:
                weight = row[column := pattern[last - k]]
                row[column], self.columns[stored + k], self.weights[stored + k] = 0, column, weight
                return pivot + weight

            pivot = self.memory.loop(0, later, keep, leaving)
            # −1 marks a state that nothing leaves, and spares its value of 0 a division by 0.
            self.pivots[place], self.exits[place] = jnp.where(pivot == 0, -1, pivot), leaving
            row[place], self.uppers[place], self.lowers[place + 1] = 0, stored, stored + later
            return place + 1, stored + later, work

        def goes_on(state: tuple) -> Flag:
            place, stored, work = state
            is_cheap = work // tuning.ELIMINATION_WORK <= place - first + tuning.ELIMINATION_GRACE
            return (place < end) & (stored <= self.room) & is_cheap

        self.lowers[first] = 0
        return self.memory.repeat(goes_on, eliminate, (first, ZERO, ZERO))[0] == end

    def substitute(
        self, first: Index, end: Index, x: Cells, rhs: Callable[[Index], Scalar]
    ) -> None:
        """Solve for the component that was just factored. `x` holds those before it."""

        def add(column: Index, weight: Scalar, total: Scalar) -> Scalar:
            return total + weight * x[column]

        def forward(place: Index, _: None) -> None:
            def add_known(column: Index, chance: Scalar, total: Scalar) -> Scalar:
                return jnp.where(column < first, add(column, chance, total), total)

            x[place] = self._over_lower(place, add, self.over_edges(place, add_known, rhs(place)))

        def backward(step: Index, _: None) -> None:
            place = end - 1 - step
            x[place] = self._over_upper(place, add, x[place]) / self.pivots[place]

        self.memory.loop(first, end, forward)
        self.memory.loop(0, end - first, backward)

    def substitute_transposed(self, first: Index, end: Index, x: Cells) -> None:
        """`x` holds all that flows into the component. What flows on is added to those before."""

        def send(column: Index, weight: Scalar, mass: Scalar) -> Scalar:
            x[column] += weight * mass
            return mass

        def forward(place: Index, _: None) -> None:
            x[place] = mass = x[place] / self.pivots[place]
            self._over_upper(place, send, mass)

        def backward(step: Index, _: None) -> None:
            def send_on(column: Index, chance: Scalar, mass: Scalar) -> Scalar:
                return send(column, jnp.where(column < first, chance, 0), mass)

            place = end - 1 - step
            self.over_edges(place, send_on, self._over_lower(place, send, x[place]))

        self.memory.loop(first, end, forward)
        self.memory.loop(0, end - first, backward)
