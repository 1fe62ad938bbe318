"""Policy iteration on one strong component at a time, in scalar code (Dai et al., 2011).

A state that lies on no cycle takes one backup. Nothing here is certified: `ordered_optimum.py`
checks the result.
"""

import jax.numpy as jnp

from jaxmdp._src.control import search_tuning as tuning
from jaxmdp._src.kernels.components import Components, Graph
from jaxmdp._src.linear.elimination import Elimination
from jaxmdp._src.support.arrays import take
from jaxmdp._src.support.scalar_code import ZERO, Index, Memory
from jaxmdp._src.support.types import Actions, Count, Flag, PerAction, PerState, Scalar

_MARGIN = 1e-14
"""An action changes only if it gains this share of its terms, so that rounding does not do it."""


def iterate_in_turn(
    graph: Graph, order: Components, leak: Scalar, rewards: PerAction, policy: Actions
) -> tuple[PerState, Actions, Count]:
    """Values, a policy, and the most improvements that a component took, or 0 if it gave up.

    Args:
        graph: γP, in order.
        order: its components.
        leak: 1 − γ. It must be positive, however slightly, so that every policy has values.
        rewards: −inf for an action that is not allowed.
        policy: where to start.
    """
    memory, (size, num_actions), rewards = (
        Memory(),
        rewards.shape,
        take(rewards, order.states).ravel(),
    )
    x = memory.cells(jnp.zeros(size))
    rows = memory.cells(
        jnp.arange(size, dtype=jnp.uint32) * num_actions
        + take(policy, order.states).astype(jnp.uint32)
    )

    def span(row: Index) -> tuple[Index, Index]:
        return memory.read(graph.starts, row), memory.read(graph.starts, row + 1)

    elimination = Elimination(memory, graph, lambda p: span(rows[p]), leak, size)

    def back_up(place: Index, has_changed: Flag) -> Flag:
        """In place, as in Gauss-Seidel, and with the time spent staying put divided out."""
        own = rows[place]

        def add(edge: Index, sums: tuple[Scalar, ...]) -> tuple[Scalar, ...]:
            chance = memory.read(graph.chances, edge)
            term = chance * x[memory.read(graph.targets, edge)]
            return sums[0] + term, sums[1] + jnp.abs(term), sums[2] + chance

        def weigh(row: Index, best: tuple) -> tuple:
            reward = memory.read(rewards, row)
            total, gross, leaving = memory.loop(*span(row), add, (reward, jnp.abs(reward), leak))
            value = total / leaving
            score = value + jnp.where(row == own, _MARGIN, 0) * gross / leaving
            is_better = score > best[0]
            return tuple(
                jnp.where(is_better, *two) for two in zip((score, value, row), best, strict=True)
            )

        first, nothing = own - own % num_actions, jnp.float64(-jnp.inf)
        _, x[place], row = memory.loop(first, first + num_actions, weigh, (nothing, nothing, own))
        rows[place] = row
        return has_changed | (row != own)

    def solve_next(state: tuple[Index, Index]) -> tuple[Index, Index]:
        first, end = state[0], memory.read(order.ends, state[0])

        def improve(progress: tuple[Index, Flag, Flag]) -> tuple[Index, Flag, Flag]:
            """The first policy is chosen before any is evaluated."""
            steps = progress[0]
            stop = jnp.where(steps == 0, first, end)
            is_sound = elimination.factor(first, stop) & (steps < tuning.MOST_ORDERED_STEPS)
            stop = jnp.where(is_sound, stop, first)
            elimination.substitute(first, stop, x, lambda p: memory.read(rewards, rows[p]))
            has_changed = memory.loop(first, end, back_up, steps == 0)
            return steps + 1, is_sound & has_changed & (end - first > 1), is_sound

        steps, _, is_sound = memory.repeat(lambda at: at[1], improve, (ZERO, True, True))
        return end, jnp.where(is_sound, jnp.maximum(state[1], steps), 0)

    steps = memory.repeat(lambda at: (at[0] < size) & (at[1] > 0), solve_next, (ZERO, ZERO + 1))[1]
    actions = (take(rows.array, order.places) % num_actions).astype(jnp.int32)
    return take(x.array, order.places), actions, steps.astype(jnp.int32)
