"""The search for optimal values over an infinite horizon. It runs in float64.

Each step improves the policy and moves the values toward that policy's own. Value iteration moves
them by one backup, policy iteration all the way, and the default only as far as is useful while
the policy is still changing. With a temperature, policy iteration is Newton's method.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxmdp._src.bellman.operator import Chooser
from jaxmdp._src.bellman.stopping import MOST_BACKUPS, Stopping
from jaxmdp._src.bellman.undiscounted import ending_policy, system_of
from jaxmdp._src.kernels import Kernel
from jaxmdp._src.linear import Discount, System, solve
from jaxmdp._src.linear.accuracy import ROUNDING
from jaxmdp._src.linear.bounds import advantages_of
from jaxmdp._src.support.arrays import max_norm
from jaxmdp._src.support.batch import any_in_batch
from jaxmdp._src.support.types import (
    Count,
    Flag,
    PerAction,
    PerState,
    Policy,
    Scalar,
    pytree,
    static,
)

METHODS = ("auto", "value_iteration", "policy_iteration")

_AIM = 1e-9
"""Relative to max|V|, and in float32 too: a coarser search could not tell close actions apart."""
_FORCING = 0.1
"""While much of the policy changes, the default cuts its evaluation's residual by this factor."""
_TIGHTENING = 0.95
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
        return system_of(self.kernel, policy, self.discount)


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


class _Gauge(NamedTuple):
    """The largest Bellman residual, and the levels that it is measured against."""

    residual: Scalar
    ceiling: Scalar
    """The least residual so far. For backups, what it would be without rounding."""
    goal: Scalar
    """A residual this small proves the target."""
    floor: Scalar
    """Under this, rounding hides any gain."""


class _State(NamedTuple):
    progress: Progress
    """Its values are those gained since the last rebase."""
    gauge: _Gauge
    forcing: Scalar
    turnover: Scalar
    """The share of the policy that the last step changed."""


def _iterate(control: Control, base: Progress, until: Count) -> Progress:
    """Search the problem whose rewards are `base.advantages`, down to its rounding floor."""
    chooser, discount, is_one = control.chooser, control.discount, control.discount.is_one
    pace = discount.gamma if control.method == "value_iteration" else 1

    def advance(state: _State) -> _State:
        before = state.progress
        change, endless_state = _evaluate(control, state)
        gained = before.values + change
        advantages = control.advantages(base.advantages, gained)
        gauge = _measure(control, base.values, gained, advantages, pace * state.gauge.ceiling)
        margin = gauge.floor / 2
        if discount.near_one:
            margin += jnp.where(is_one, 4 * max_norm(chooser.earned(advantages, before.policy)), 0)
        policy = chooser.improve(advantages, before.policy, margin)
        settled = (gauge.residual <= gauge.goal) & (endless_state < 0)
        progress = Progress(gained, advantages, policy, before.steps + 1, settled, endless_state)
        # Loose evaluations can cycle, so each step without progress makes the next more exact.
        forcing = state.forcing * jnp.where(gauge.residual < state.gauge.ceiling, 1, _TIGHTENING)
        return _State(progress, gauge, forcing, (policy != before.policy).mean(dtype=float))

    def unfinished(state: _State) -> Flag:
        progress, gauge = state.progress, state.gauge
        at_floor = (gauge.ceiling <= gauge.floor) & (progress.steps > base.steps) & ~is_one
        is_sound = jnp.isfinite(gauge.residual) & (progress.endless_state < 0)
        return ~progress.settled & ~at_floor & is_sound & (progress.steps < until)

    zero = jnp.zeros_like(base.values)
    gauge = _measure(control, base.values, zero, base.advantages, jnp.asarray(jnp.inf))
    # At γ = 1 neither the advantages nor a small residual mean much before an evaluation.
    policy = jnp.where(is_one, base.policy, chooser.choose(base.advantages))
    settled = (gauge.residual <= gauge.goal) & (~is_one | (base.steps > 0))
    start = base._replace(values=zero, policy=policy, settled=settled)
    end = lax.while_loop(
        unfinished, advance, _State(start, gauge, jnp.asarray(_FORCING), jnp.ones(()))
    )
    return end.progress._replace(
        values=jnp.where(chooser.terminal, 0, base.values + end.progress.values)
    )


def _measure(
    control: Control, base: PerState, gained: PerState, advantages: PerAction, ceiling: Scalar
) -> _Gauge:
    discount, tol, temperature = control.discount, control.stopping.tol, control.chooser.temperature
    residual, size = max_norm(control.chooser.best(advantages)), max_norm(base + gained)
    softness = 0 if temperature is None else 4 * ROUNDING * temperature
    floor = 4 * ROUNDING * jnp.where(discount.is_one, 8 * size, max_norm(gained)) + softness
    proof = (_AIM * size if tol is None else tol) * discount.complement / 2
    goal = jnp.where(discount.is_one, floor, jnp.maximum(proof, 2 * softness))
    return _Gauge(residual, jnp.minimum(ceiling, residual), goal, floor)


def _evaluate(control: Control, state: _State) -> tuple[PerState, Count]:
    """How the values move toward the current policy's, and a state where it pays for ever."""
    chooser, discount, gauge = control.chooser, control.discount, state.gauge
    policy = state.progress.policy
    shortfall = chooser.earned(state.progress.advantages, policy)

    def by_solving() -> tuple[PerState, Count]:
        slack = jnp.maximum(gauge.goal, gauge.floor) / jnp.where(discount.is_one, 16, 2)
        if control.method == "auto":
            # The more actions there are, the more a step costs, and the sooner it pays to be exact.
            settling = state.turnover * min(30.0, (5.6 / control.kernel.shape[1]) ** 4)
            forcing = jnp.where(discount.is_one, 0, jnp.minimum(state.forcing, settling))
            slack = jnp.maximum(slack, forcing * gauge.residual)
        system = control.system(policy)
        endless = system.excluded & (chooser.earned(control.rewards, policy) != 0)
        endless_state = jnp.where(endless.any(), endless.argmax(), -1).astype(jnp.int32)
        return solve(system, shortfall, slack=slack), endless_state

    def by_backup() -> tuple[PerState, Count]:
        return shortfall, state.progress.endless_state

    if control.method != "value_iteration":
        return by_solving()
    # At γ = 1 backups can settle on values that no policy earns, so there it evaluates exactly.
    return lax.cond(discount.is_one, by_solving, by_backup) if discount.near_one else by_backup()
