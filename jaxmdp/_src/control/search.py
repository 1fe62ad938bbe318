"""Policy iteration over an infinite horizon. With a temperature, it is Newton's method.

Each step evaluates a policy and improves it, in float64. `search_state.py` describes the phases.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmdp._src.bellman.operator import Bellman
from jaxmdp._src.bellman.stopping import Stopping
from jaxmdp._src.bellman.undiscounted import without_new_loops
from jaxmdp._src.control import exact_steps, loose_steps, search_tuning
from jaxmdp._src.control.search_state import DONE, EXACT, LOOSE, Pacing, Refining, Search
from jaxmdp._src.linear import System, solve, solve_and_keep
from jaxmdp._src.linear.solvers.sparse_lu import HostFactors, suits_host
from jaxmdp._src.support.batch import any_in_batch, when
from jaxmdp._src.support.reductions import any_of
from jaxmdp._src.support.types import Count, Flag, PerAction, PerState, Policy, Scalar


def begin(
    bellman: Bellman, values: PerState | None, policy: Policy, is_loose: Flag, steps: Count
) -> Search:
    """A search that starts, or goes on, from `values` if it `is_loose`, and else from `policy`."""
    zeros, zero, no = jnp.zeros(len(policy)), jnp.zeros(()), jnp.bool_(False)
    pacing = Pacing(zero, zeros, zeros, zero, zero, zero, zero + search_tuning.FORCING, zero + 1)
    phase, refining = jnp.where(is_loose, LOOSE, EXACT), Refining(jnp.int32(0), no, no, no)
    nothing = Search(
        zeros, bellman.rewards, policy, policy, zeros, zero, phase, steps, pacing, refining
    )
    state = loose_steps.moved(bellman, nothing, zeros if values is None else values)
    policy = jnp.where(is_loose, state.policy, policy)
    pacing = state.pacing._replace(least_residual=state.pacing.residual)
    factors = HostFactors.blank(len(policy)) if suits_host(bellman.kernel) else None
    return state._replace(policy=policy, evaluated=policy, pacing=pacing, factors=factors)


def search(bellman: Bellman, stopping: Stopping, start: Search, until: Count) -> Search:
    """Take steps until the search is over, or until step number `until`."""

    def evaluate(
        system: System, rhs: PerState, slack: Scalar, factors: Any
    ) -> tuple[PerState, Any]:
        if factors is None:
            return solve(system, rhs, slack=slack), None
        return solve_and_keep(system, rhs, slack=slack, factors=factors)

    def improve_loosely(state: Search, change: PerState) -> Search:
        """After a slow evaluation, backups carry the news of each improvement further."""
        factors, kernel = state.factors, bellman.kernel
        backups = None if factors is None else search_tuning.backups_after(factors.products, kernel)
        return loose_steps.improve(bellman, stopping, state, change, backups)

    def following(state: Search, system: System) -> Search:
        factors = state.factors and state.factors.for_next(any_of(state.policy != system.policy))
        return state._replace(steps=state.steps + 1, factors=factors)

    def advance_loosely(state: Search) -> Search:
        system = without_new_loops(bellman, state.policy, state.evaluated)
        change, factors = state.pacing.shortfall, state.factors
        if stopping.method != "value_iteration":
            slack = loose_steps.slack(stopping, state.pacing)
            change, factors = evaluate(system, change, slack, factors)
        return following(improve_loosely(state._replace(factors=factors), change), system)

    def advance(state: Search) -> Search:
        """The phases share one solver, because each is slow to compile."""
        system, is_loose = (
            without_new_loops(bellman, state.policy, state.evaluated),
            state.phase == LOOSE,
        )
        shortfall = state.pacing.shortfall
        sides = when(
            ~is_loose,
            lambda: exact_steps.right_hand_sides(bellman, state, system.policy),
            (shortfall,) * 2,
        )
        rhs, sizes = jnp.where(is_loose, shortfall, sides[0]), sides[1]
        has_both_signs = when(
            ~is_loose, lambda: any_of(sizes != rhs) & any_of(sizes != -rhs), is_loose
        )
        slack = jnp.where(is_loose, loose_steps.slack(stopping, state.pacing), 0)

        def solve_next(turn: Count, found: tuple) -> tuple:
            solution, factors = evaluate(system, jnp.where(turn == 0, rhs, sizes), slack, found[2])
            return jnp.where(turn == 0, solution, found[0]), jnp.abs(solution), factors

        solves = 1 + jnp.int32(any_in_batch(has_both_signs & ~is_loose))
        if stopping.method == "value_iteration":
            solves = jnp.where(is_loose, 0, solves)
        start = rhs, sizes, state.factors
        change, gross, factors = lax.fori_loop(jnp.int32(0), solves, solve_next, start)
        state = state._replace(factors=factors)
        loose = when(is_loose, lambda: improve_loosely(state, change), state)

        def exactly() -> Search:
            exact = exact_steps.improve(bellman, stopping, state, system, change, gross)
            return jax.tree.map(partial(jnp.where, is_loose), loose, exact)

        return following(when(~is_loose, exactly, loose), system)

    is_complete = stopping.is_final or bellman.discount.near_one
    last, step = (DONE, advance) if is_complete else (EXACT, advance_loosely)
    end = lax.while_loop(lambda state: (state.phase < last) & (state.steps < until), step, start)
    is_stale = end.noise > 0

    def advantages() -> PerAction:
        table = bellman.centred_advantages(end.pacing.centre, end.pacing.offsets)
        return jnp.where(is_stale, table, end.advantages) if is_complete else table

    table = when(is_stale, advantages, end.advantages) if is_complete else advantages()
    return end._replace(advantages=table)
