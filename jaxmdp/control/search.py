"""The search for optimal values over an infinite horizon. It runs in float64.

Each step improves the policy and moves the values toward that policy's own. Value iteration moves
them by one backup, policy iteration all the way, and the default only as far as is useful while
the policy is still changing. With a temperature, policy iteration is Newton's method.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxmdp.control.choice import Chooser
from jaxmdp.control.ending import ending_policy
from jaxmdp.evaluation.stopping import MOST_BACKUPS, Stopping
from jaxmdp.linalg import Discount, System, solve
from jaxmdp.linalg.bounds import advantages_of
from jaxmdp.linalg.system import ROUNDING
from jaxmdp.support.arrays import max_norm
from jaxmdp.support.batch import any_in_batch
from jaxmdp.support.types import Count, Flag, PerAction, PerState, Policy, Scalar, pytree, static
from jaxmdp.transitions import Kernel

METHODS = ("auto", "value_iteration", "policy_iteration")

_AIM = 1e-9
"""Relative to max|V|, and in float32 too: a coarser search could not tell close actions apart."""
_FORCING = 0.1
"""While the policy changes, the default cuts the residual of its evaluation by this factor."""
_MAX_REBASES = 5


@pytree
class Control:
    """An optimal control problem, and how to search it."""

    kernel: Kernel
    rewards: PerAction
    discount: Discount
    chooser: Chooser
    stopping: Stopping
    method: str = static()

    @property
    def step_limit(self) -> int:
        """Where the search gives up, unless the caller set `max_steps`."""
        return (
            MOST_BACKUPS if self.method == "value_iteration" else 1000 + 10 * self.kernel.shape[0]
        )

    def advantages(self, rewards: PerAction, values: PerState) -> PerAction:
        return advantages_of(self.kernel, rewards, self.discount, values)

    def system(self, policy: Policy) -> System:
        return System.of(self.kernel, policy, self.discount)


class Progress(NamedTuple):
    values: PerState
    advantages: PerAction
    policy: Policy
    steps: Count
    settled: Flag
    endless_state: Count
    """At γ = 1, a state that pays for ever, or −1."""


def first_policy(control: Control) -> Policy:
    chooser = control.chooser
    greedy = chooser.choose(control.rewards)
    if not control.discount.near_one:
        return greedy
    if chooser.temperature is not None:
        return jnp.where(control.discount.is_one, chooser.uniform(), greedy)
    ending = lax.cond(
        any_in_batch(control.discount.is_one),
        lambda: ending_policy(control.kernel, control.rewards, chooser.legal),
        lambda: greedy,
    )
    return jnp.where(control.discount.is_one, ending, greedy)


def search(
    control: Control, values: PerState, policy: Policy, steps: Count, until: Count
) -> Progress:
    """Go on from `values` and `policy`, until settled or until step number `until`.

    Near γ = 1, float64 values are too coarse to rank the actions. Their advantages are then taken
    as the rewards of a new problem, which has the same optimal policy and far smaller values.
    """

    def rebase(state: tuple[Progress, Count]) -> tuple[Progress, Count]:
        progress, rounds = state
        rewards = lax.cond(
            any_in_batch((progress.values != 0).any()),
            lambda: control.advantages(control.rewards, progress.values),
            lambda: control.rewards,
        )
        return _iterate(control, progress._replace(advantages=rewards), until), rounds + 1

    def unfinished(state: tuple[Progress, Count]) -> Flag:
        progress, rounds = state
        may_go_on = (
            (progress.steps < until) & (progress.endless_state < 0) & (rounds < _MAX_REBASES)
        )
        return (rounds == 0) | (~progress.settled & may_go_on)

    start = Progress(values, control.rewards, policy, steps, jnp.bool_(False), jnp.int32(-1))
    return lax.while_loop(unfinished, rebase, (start, jnp.int32(0)))[0]


class _State(NamedTuple):
    gained: PerState
    advantages: PerAction
    policy: Policy
    residual: Scalar
    ceiling: Scalar
    """The least residual so far. For backups, what it would be without rounding."""
    goal: Scalar
    floor: Scalar
    forcing: Scalar
    is_stable: Flag
    steps: Count
    endless_state: Count


def _iterate(control: Control, base: Progress, until: Count) -> Progress:
    """Search the problem whose rewards are `base.advantages`, down to its rounding floor."""
    chooser, discount, tol = control.chooser, control.discount, control.stopping.tol
    is_one = discount.is_one

    def levels(gained: PerState) -> tuple[Scalar, Scalar]:
        """The residual that proves the target, and the one under which rounding hides any gain."""
        size = max_norm(base.values + gained)
        floor = 4 * ROUNDING * jnp.where(is_one, 8 * size, max_norm(gained))
        if chooser.temperature is not None:
            floor += 4 * ROUNDING * chooser.temperature
        target = _AIM * size if tol is None else tol
        return jnp.where(is_one, floor, target * discount.complement / 2), floor

    def advance(state: _State) -> _State:
        change, endless_state = _evaluate(control, state)
        gained = state.gained + change
        advantages = control.advantages(base.advantages, gained)
        residual, (goal, floor) = max_norm(chooser.best(advantages)), levels(gained)
        margin = floor / 2
        if discount.near_one:
            margin += jnp.where(is_one, 4 * max_norm(chooser.earned(advantages, state.policy)), 0)
        policy = chooser.improve(advantages, state.policy, margin)
        # Loose evaluations can cycle, so each step without progress makes the next more exact.
        forcing = jnp.where(residual < state.ceiling, state.forcing, 0.95 * state.forcing)
        pace = discount.gamma if control.method == "value_iteration" else 1
        ceiling = jnp.minimum(pace * state.ceiling, residual)
        is_stable = (policy == state.policy).all()
        return _State(
            gained,
            advantages,
            policy,
            residual,
            ceiling,
            goal,
            floor,
            forcing,
            is_stable,
            state.steps + 1,
            endless_state,
        )

    def is_close(state: _State) -> Flag:
        # At γ = 1 a small residual proves nothing until the policy has been evaluated.
        return (state.residual <= state.goal) & (~is_one | (state.steps > 0))

    def unfinished(state: _State) -> Flag:
        at_floor = (jnp.where(is_one, state.residual, state.ceiling) <= state.floor) & (
            state.steps > base.steps
        )
        is_sound = jnp.isfinite(state.residual) & (state.endless_state < 0)
        return ~is_close(state) & ~at_floor & is_sound & (state.steps < until)

    zero, residual = jnp.zeros_like(base.values), max_norm(chooser.best(base.advantages))
    policy = jnp.where(
        is_one, base.policy, chooser.improve(base.advantages, base.policy, jnp.zeros(()))
    )
    start = _State(
        zero,
        base.advantages,
        policy,
        residual,
        residual,
        *levels(zero),
        jnp.asarray(_FORCING),
        jnp.bool_(False),
        base.steps,
        base.endless_state,
    )
    end = lax.while_loop(unfinished, advance, start)
    settled = (
        is_close(end)
        | (end.residual <= end.floor) & (end.floor <= 8 * ROUNDING * _temperature(chooser))
    ) & (end.endless_state < 0)
    values = jnp.where(chooser.terminal, 0, base.values + end.gained)
    return Progress(values, end.advantages, end.policy, end.steps, settled, end.endless_state)


def _temperature(chooser: Chooser) -> Scalar:
    return jnp.zeros(()) if chooser.temperature is None else chooser.temperature


def _evaluate(control: Control, state: _State) -> tuple[PerState, Count]:
    """How the values move toward those of the current policy, and a state where it pays for ever."""
    chooser, discount = control.chooser, control.discount
    shortfall = chooser.earned(state.advantages, state.policy)

    def by_solving() -> tuple[PerState, Count]:
        slack = jnp.maximum(state.goal, state.floor) / 16
        if control.method == "auto":
            is_exact = state.is_stable | discount.is_one
            slack = jnp.where(is_exact, slack, jnp.maximum(slack, state.forcing * state.residual))
        system = control.system(state.policy)
        endless = system.excluded & (chooser.earned(control.rewards, state.policy) != 0)
        endless_state = jnp.where(endless.any(), endless.argmax(), -1).astype(jnp.int32)
        return solve(system, shortfall, slack=slack), endless_state

    def by_backup() -> tuple[PerState, Count]:
        return shortfall, state.endless_state

    if control.method != "value_iteration":
        return by_solving()
    # At γ = 1 backups can settle on values that no policy earns, so there it evaluates exactly.
    return lax.cond(discount.is_one, by_solving, by_backup) if discount.near_one else by_backup()
