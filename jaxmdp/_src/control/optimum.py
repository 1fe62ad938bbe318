"""One stage of the search for V*, with the states worth −inf set aside. It runs in float64."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmdp._src.bellman import undiscounted
from jaxmdp._src.bellman.bounds import is_proven
from jaxmdp._src.bellman.dead_ends import avoiding_dead_ends, has_survivor, if_any
from jaxmdp._src.bellman.operator import Bellman
from jaxmdp._src.bellman.stopping import MOST_BACKUPS, Stopping
from jaxmdp._src.control.optimality import advantage_noise, distance_to_optimum, optimal_actions
from jaxmdp._src.control.search import begin, search
from jaxmdp._src.control.search_state import DONE, FAILED, LOOSE, Search
from jaxmdp._src.model.policy import even_over
from jaxmdp._src.support.batch import when
from jaxmdp._src.support.bits import from_bits, to_bits
from jaxmdp._src.support.reductions import any_of
from jaxmdp._src.support.types import (
    ActionMask,
    Count,
    Flag,
    PerAction,
    PerState,
    Policy,
    Scalar,
    StateMask,
)


class Checkpoint(NamedTuple):
    """Enough of a search to go on from."""

    values: Any
    """As `to_bits` gives them, so that float32 does not round them."""
    policy: Policy
    is_loose: Flag
    steps: Count

    @classmethod
    def first(cls, shape: tuple[int, int], stopping: Stopping, is_soft: bool) -> "Checkpoint":
        policy = np.zeros(shape, stopping.dtype) if is_soft else np.zeros(shape[0], np.int32)
        return cls(np.zeros((shape[0], 2), np.uint32), policy, np.True_, np.int32(0))  # type: ignore[arg-type]


class Status(NamedTuple):
    """Where a search stands, and why it failed if it did."""

    checkpoint: Any
    """A `Checkpoint`, or None after backward induction."""
    steps: Count
    bound: Scalar
    endless_state: Count
    """At γ = 1, a state that keeps the best total from being finite, or −1."""
    has_survivor: Flag
    is_over: Flag


class Optimum(NamedTuple):
    """Its numbers are finite. They are worth nothing where no action is `safe`."""

    values: PerState
    action_values: PerAction
    advantages: PerAction | None
    policy: Policy
    optimal_actions: ActionMask
    safe: ActionMask | None
    converged: Flag
    is_usable: Flag
    status: Status


class Job(NamedTuple):
    bellman: Bellman
    dead_ends: StateMask | None
    stopping: Stopping
    start: Checkpoint | None
    budget: Count | None
    """The most steps to take from `start`."""
    is_ordered: Flag | bool = False
    """Whether the model is to be solved by its components, so that loose steps would be wasted."""

    @property
    def may_doom(self) -> bool:
        return self.bellman.discount.near_one or self.dead_ends is not None

    @property
    def normalized(self) -> Bellman:
        return self.bellman.normalized() if self.stopping.dtype == np.float32 else self.bellman


def step_limit(stopping: Stopping, num_states: int) -> int:
    """Where a search gives up, unless the caller set `max_steps`."""
    return MOST_BACKUPS if stopping.method == "value_iteration" else 1000 + 10 * num_states


def discounted_policy(bellman: Bellman) -> Policy:
    """A policy that is optimal in norm at a γ well below 1, as a start for another search."""
    stopping, actions = (
        replace(Stopping.read(None, None), is_final=False),
        bellman.choose(bellman.rewards),
    )
    start = begin(bellman, None, actions, jnp.bool_(True), jnp.int32(0))
    return search(bellman, stopping, start, jnp.int32(step_limit(stopping, len(actions)))).policy


def loose_optimum(job: Job) -> tuple[Optimum, Flag]:
    """`find_optimum` by loose steps alone, and whether they were enough. Most often they are."""
    whole, start = job.bellman, job.start
    is_unusual = whole.discount.is_near_one | job.is_ordered
    if job.dead_ends is not None:
        is_unusual |= any_of(job.dead_ends)
    if start is not None:
        is_unusual |= ~start.is_loose
    usual = replace(whole, discount=whole.discount.below_one())
    quick = Job(usual, None, replace(job.stopping, is_final=False), start, job.budget)
    found = find_optimum(quick, is_idle=is_unusual)
    status = found.status
    has_paused = status.checkpoint.is_loose & ~status.is_over
    if start is not None:
        checkpoint = jax.tree.map(partial(jnp.where, is_unusual), start, status.checkpoint)
        status = status._replace(checkpoint=checkpoint)
    found = found._replace(safe=whole.legal if job.may_doom else None, status=status)
    return found, ~is_unusual & (found.is_usable | has_paused)


def find_optimum(job: Job, *, is_idle: Flag | bool = False) -> Optimum:
    whole, (_, dead_ends, stopping, start, budget, _) = job.normalized, job
    kernel, discount = whole.kernel, whole.discount
    alive = whole.legal
    if dead_ends is not None:
        alive = if_any(
            dead_ends, lambda: avoiding_dead_ends(kernel, whole.legal, dead_ends)[1], alive
        )
    safe, policy = undiscounted.only_at_one(
        discount,
        lambda: undiscounted.surely_ending(kernel, whole.rewards, alive),
        (alive, jnp.zeros(kernel.shape[0], jnp.int32)),
    )
    doomed = ~safe.any(axis=1)
    safe = safe if job.may_doom else None
    bellman = whole.confined(safe)
    policy = (
        even_over(bellman.legal)
        if whole.is_soft
        else jnp.where(doomed, bellman.argmax(0 * whole.rewards), policy)
    )

    values, is_loose, steps = None, ~discount.is_one, jnp.int32(0)
    if start is not None:
        values, steps, is_loose = from_bits(start.values), start.steps, is_loose & start.is_loose
        policy = jnp.where(steps > 0, start.policy, policy)
    limit = stopping.limit(step_limit(stopping, kernel.shape[0]))
    until = (
        limit if budget is None else steps + jnp.minimum(limit - steps, budget.astype(jnp.int32))
    )
    end = search(
        bellman,
        stopping,
        begin(bellman, values, policy, is_loose, steps),
        jnp.where(is_idle, 0, until),
    )

    noise, settled = advantage_noise(bellman, stopping, end), end.phase == DONE
    optimal = optimal_actions(bellman, end, noise)
    bound = distance_to_optimum(bellman, stopping, end, noise)
    endless_state = undiscounted.only_at_one(
        discount,
        lambda: _endless_state(
            replace(whole, legal=alive), bellman, stopping, end, doomed, noise, optimal
        ),
        jnp.int32(-1),
    )
    survives = has_survivor(doomed, whole.terminal)
    converged, usable = stopping.verdict(bound, settled, end.steps)
    usable &= ~settled | is_proven(bound, discount, end.values, bellman.rewards)
    usable &= (endless_state < 0) & survives & (end.phase != FAILED)
    is_over = (
        (end.phase >= DONE) | (end.steps < until) | (end.steps >= limit) | (endless_state >= 0)
    )
    checkpoint = Checkpoint(to_bits(end.values), end.evaluated, end.phase == LOOSE, end.steps)
    status = Status(checkpoint, end.steps, bound, endless_state, survives, is_over)
    return Optimum(*tables_from(bellman, end), optimal, safe, converged, usable, status)


def tables_from(
    bellman: Bellman, end: Search
) -> tuple[PerState, PerAction, PerAction | None, Policy]:
    values = jnp.where(bellman.terminal, 0, end.values)
    advantages = jnp.where(bellman.terminal[:, None], 0, end.advantages)
    table = values[:, None] + advantages
    # An action worth far less than its state has lost its digits in that sum.
    has_cancelled = any_of(bellman.legal & (jnp.abs(table) < 1e-6 * jnp.abs(values)[:, None]))
    table = when(
        has_cancelled, lambda: jnp.where(has_cancelled, bellman.lookahead(values), table), table
    )
    return values, table, advantages if bellman.is_soft else None, end.policy


def _endless_state(
    whole: Bellman,
    searched: Bellman,
    stopping: Stopping,
    end: Search,
    doomed: StateMask,
    noise: PerAction,
    tied: ActionMask,
) -> Count:
    """At γ = 1, a state to blame if the best total rises, has no limit, or is nowhere finite."""
    settled, rewards = end.phase == DONE, whole.rewards
    margin = 4 * stopping.epsilon * jnp.abs(rewards)
    gains = jnp.where(settled, end.advantages - noise, rewards - margin)
    state = undiscounted.unbounded_state(
        replace(whole, legal=jnp.where(doomed[:, None], whole.legal, searched.legal)),
        doomed,
        jnp.where(doomed[:, None], rewards + margin, gains),
        tied & settled & ~doomed[:, None],
        jnp.where(settled, -end.values - 1e-6 * end.gross, 0),
    )
    is_falling = doomed & whole.legal.any(axis=1) & ~has_survivor(doomed, whole.terminal)
    return jnp.where((state < 0) & any_of(is_falling), is_falling.argmax().astype(jnp.int32), state)
