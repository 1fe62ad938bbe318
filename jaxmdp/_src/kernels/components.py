"""A sparse kernel as a graph, and its strong components in the order in which to solve them."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

from jaxmdp._src.kernels.kernel import Kernel
from jaxmdp._src.support.arrays import take
from jaxmdp._src.support.scalar_code import ZERO, Index, Memory
from jaxmdp._src.support.types import PerAction, Scalar, StateMask

DEPTH_FIRST_FROM = 256
"""With fewer states, passes over the whole kernel are as quick, and can be batched."""
_PLACED = np.uint32(2**32 - 1)


class Graph(NamedTuple):
    """The moves to other states, in compressed rows. Row s·A + a is a state and an action."""

    starts: UInt32[Array, "S*A+1"]
    targets: UInt32[Array, "E"]
    chances: Float[Array, "E"]

    @classmethod
    def of(cls, kernel: Kernel, weights: PerAction) -> "Graph":
        """With each row multiplied by its weight. The kernel must have `entries`."""
        entries = kernel.entries()
        assert entries is not None
        memory, weights, num_actions = Memory(), weights.ravel(), np.uint32(kernel.shape[1])
        rows, targets, chances = (
            entries[0].view(jnp.uint32),
            entries[1].view(jnp.uint32),
            entries[2],
        )
        ends = memory.cells(jnp.zeros(len(weights) + 3, jnp.uint32))
        sorted_targets, sorted_chances = map(memory.cells, _zeros_like(targets, chances))

        def read(entry: Index) -> tuple[Index, Index, Scalar]:
            """An entry that is no move goes to a spare row at the end."""
            row, target = memory.read(rows, entry), memory.read(targets, entry)
            chance = memory.read(chances, entry) * memory.read(weights, row)
            is_move = (chance != 0) & (target != row // num_actions)
            return jnp.where(is_move, row, len(weights)), target, chance

        def count(entry: Index, _: None) -> None:
            ends[read(entry)[0] + 2] += 1

        def add_up(row: Index, total: Index) -> Index:
            ends[row] = total = total + ends[row]
            return total

        def place(entry: Index, _: None) -> None:
            row, target, chance = read(entry)
            slot = ends[row + 1]
            ends[row + 1], sorted_targets[slot], sorted_chances[slot] = slot + 1, target, chance

        # A counting sort.
        memory.loop(0, len(rows), count)
        memory.loop(0, len(ends.array), add_up, ZERO)
        memory.loop(0, len(rows), place)
        return cls(ends.array[:-2], sorted_targets.array, sorted_chances.array)

    def in_order(self, order: "Components") -> "Graph":
        """With each state renamed by its place, so that a sweep reads memory from end to end."""
        memory, num_actions = Memory(), len(self.starts[1:]) // len(order.states)
        starts, targets, chances = map(memory.cells, _zeros_like(*self))

        def copy_edge(edge: Index, slot: Index) -> Index:
            targets[slot] = memory.read(order.places, memory.read(self.targets, edge))
            chances[slot] = memory.read(self.chances, edge)
            return slot + 1

        def copy_state(place: Index, slot: Index) -> Index:
            row = memory.read(order.states, place) * num_actions
            first = memory.read(self.starts, row)

            def copy_end(action: Index, _: Index) -> Index:
                end = memory.read(self.starts, row + action + 1)
                starts[place * num_actions + action + 1] = slot + end - first
                return end

            return memory.loop(first, memory.loop(0, num_actions, copy_end, first), copy_edge, slot)

        memory.loop(0, len(order.states), copy_state, ZERO)
        return Graph(starts.array, targets.array, chances.array)


def _zeros_like(*arrays: Array) -> list[Array]:
    return [jnp.zeros_like(array) for array in arrays]


class Components(NamedTuple):
    """States in order: each component stands together, after all the others that it can reach.

    Within one they are in the postorder of a depth-first search, so few moves lead forwards.
    """

    states: UInt32[Array, "S"]
    places: UInt32[Array, "S"]
    """Where each state stands."""
    firsts: UInt32[Array, "S"]
    """For each place, where its component begins."""
    ends: UInt32[Array, "S"]

    @classmethod
    def of(cls, graph: Graph, num_states: int) -> "Components":
        starts = graph.starts[:: len(graph.starts[1:]) // num_states]
        return _search(starts, graph.targets, jnp.zeros(num_states + 1, jnp.uint32))

    def are_closed(self, graph: Graph) -> StateMask:
        """For each state, whether no move leaves its component."""
        memory, num_actions = Memory(), len(graph.starts[1:]) // len(self.states)
        lowest = memory.cells(self.firsts)

        def lower(edge: Index, low: Index) -> Index:
            return jnp.minimum(low, memory.read(self.places, memory.read(graph.targets, edge)))

        def visit(state: Index, _: None) -> None:
            first = memory.read(self.firsts, memory.read(self.places, state))
            start, stop = (memory.read(graph.starts, (state + k) * num_actions) for k in (0, 1))
            lowest[first] = memory.loop(start, stop, lower, lowest[first])

        memory.loop(0, len(self.states), visit)
        return take(take(lowest.array, self.firsts) == self.firsts, self.places)


def _search(starts: Array, targets: Array, zeros: Array) -> Components:
    """Tarjan's algorithm (1972), with the stack of finished states of Pearce (2016)."""
    memory, spare = Memory(), np.uint32(len(zeros) - 1)
    # The earliest visit that a state is known to lead back to. It is 0 before its own.
    earliest, finished, states, places, firsts, ends = (memory.cells(zeros) for _ in range(6))
    path, resumes, visits, heights = (memory.cells(zeros) for _ in range(4))

    def enter(state: Index, depth: Index, visit: Index, height: Index) -> None:
        path[depth], resumes[depth] = state, memory.read(starts, state)
        visits[depth], heights[depth], earliest[state] = visit, height, visit

    def advance(counts: tuple[Index, ...]) -> tuple[Index, ...]:
        """Go on from the deepest state, until it has a new successor or is finished."""
        depth, visit, height, placed = counts
        state, stop = (state := path[depth - 1]), memory.read(starts, state + 1)

        def look(scan: tuple[Index, ...]) -> tuple[Index, ...]:
            edge, low, _ = scan
            seen = earliest[memory.read(targets, edge)]
            return edge + (seen != 0), jnp.where(seen != 0, jnp.minimum(low, seen), low), seen

        start = resumes[depth - 1], earliest[state], _PLACED
        edge, low, _ = memory.repeat(lambda scan: (scan[0] < stop) & (scan[2] != 0), look, start)
        is_over, floor = edge == stop, heights[depth - 1]
        count = jnp.where(is_over & (low == visits[depth - 1]), height + 1 - floor, 0)
        resumes[depth - 1], earliest[state], finished[height] = edge, low, state
        enter(jnp.where(is_over, spare, memory.read(targets, edge)), depth, visit + 1, height)

        def place(offset: Index, _: None) -> None:
            member, at = finished[floor + offset], placed + offset
            states[at], places[member], earliest[member] = member, at, _PLACED
            firsts[at], ends[at] = placed, placed + count

        memory.loop(0, count, place)
        depth = jnp.where(is_over, depth - 1, depth + 1)
        return depth, visit + 1, height + is_over - count, placed + count

    def from_root(root: Index, placed: Index) -> Index:
        is_new = earliest[root] == 0
        enter(jnp.where(is_new, root, spare), ZERO, np.uint32(1), ZERO)
        start = is_new.astype(jnp.uint32), np.uint32(1), ZERO, placed
        return memory.repeat(lambda counts: counts[0] > 0, advance, start)[3]

    memory.loop(0, spare, from_root, ZERO)
    return Components(*(cells.array[:-1] for cells in (states, places, firsts, ends)))
