"""Running many episodes to their end, in blocks that stay in cache."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PyTree, UInt32

from jaxmdp._src.bellman.problem import Problem
from jaxmdp._src.sampling.simulation import Transition, key_seed, stepper
from jaxmdp._src.support import staging
from jaxmdp._src.support.arrays import is_integer, is_traced, take, to_host
from jaxmdp._src.support.checks import ConvergenceError, has_failed
from jaxmdp._src.support.types import (
    Count,
    Flag,
    PerState,
    Scalar,
    StateMask,
    pytree,
    static,
)

LANES = 2**16
"""Episodes that are stepped together: enough to fill the cores, few enough to stay in cache."""
TAIL = 1e-4
"""The default horizon cuts off at most this many times the largest reward."""
MOST_EPISODES = 10**9
_LONGEST_EPISODE = 10**7
_UNLIMITED = 2**31 - 1


class Moment(NamedTuple):
    """Where a block of episodes stands."""

    time: Count
    weight: Scalar
    """γ to the power of `time`."""
    states: Int[Array, "N"]
    all_ended: Flag


type Tally = Callable[[PyTree, Moment, Transition], PyTree]
"""Adds one step of every episode to some running totals."""


@pytree
class Episodes:
    """Everything that sampling needs, as the argument of a float64 routine."""

    seed: UInt32[Array, "2"]
    problem: Problem
    ends: StateMask
    patience: Count
    """The steps after which to give up, because the work is better done in stages."""
    count: int = static()

    @classmethod
    def of(
        cls, key: Array, problem: Problem, count: int, valid: Flag, patience: Count | None
    ) -> "Episodes":
        ends = problem.model.terminal
        ends = ends | problem.system.excluded if problem.horizon is None else ends
        patience = jnp.int32(_UNLIMITED) if patience is None else patience
        policy = problem.policy if is_integer(problem.policy) else problem.probabilities
        return cls(
            key_seed(key), replace(problem, policy=policy, valid=valid), ends, patience, count
        )

    def runner(self, tally: Tally) -> Callable[[Array, Array, PyTree], tuple[PyTree, Moment]]:
        """(key, start states, totals) -> the totals after every step, and the last moment."""
        problem, step, may_end = self.problem, stepper(self.problem), self.ends.any()
        longest = _LONGEST_EPISODE if problem.horizon is None else problem.horizon
        limit = jnp.minimum(self.patience, longest)

        def unfinished(carry: tuple[PyTree, Moment]) -> Flag:
            return problem.valid & ~self.is_done(carry[1]) & (carry[1].time < limit)

        def advance(key: Array, carry: tuple[PyTree, Moment]) -> tuple[PyTree, Moment]:
            totals, now = carry
            transition = step(key, now.time, now.states)
            states = transition.next_states
            ended = lax.cond(may_end, lambda: take(self.ends, states).all(), lambda: may_end)
            later = Moment(now.time + 1, now.weight * problem.discount.gamma, states, ended)
            return tally(totals, now, transition), later

        loop = staging.while_loop(unfinished, advance, "episode")
        return lambda key, states, totals: loop(
            key, (totals, Moment(jnp.int32(0), jnp.ones(()), states, jnp.bool_(False)))
        )

    def gave_up(self, steps: Count, done: Flag) -> Flag:
        return ~done & (steps >= self.patience)

    def is_done(self, now: Moment) -> Flag:
        if self.problem.horizon is not None:
            return now.all_ended | (now.time >= self.problem.horizon)
        return now.all_ended | (now.weight <= TAIL * self.problem.discount.complement)


def round_lanes(count: int) -> int:
    """At least `count` lanes. XLA does not vectorise a loop that its threads share unevenly."""
    return count if count < 1024 else count + -count % 128


def simulate(
    estimate: Callable[..., tuple[Any, Flag]],
    key: Array,
    problem: Problem,
    episodes: int,
    may_pause: bool = True,
) -> Any:
    """Call `estimate(patience, key, problem)`, which also says whether it gave up.

    How long episodes last is seldom known, so one program first runs them for a few seconds. Only
    if that is not enough do they start again in stages, which a patience of None asks for.
    """
    _check_length(problem)
    if not may_pause or not staging.is_eager(key, problem):
        return estimate(np.int32(_UNLIMITED), key, problem)[0]
    patience = staging.LONG_WORK // max(episodes, staging.LEAST_STEP_WORK)
    if patience >= _least_length(problem):
        result, gave_up = estimate(np.int32(patience), key, problem)
        if not gave_up:
            return result
    return estimate(None, key, problem)[0]


def work_of(patience: Count | None, *_: Any) -> float:
    """For `entry_point`, which runs a call in stages if its work is large."""
    return math.inf if patience is None else 0


def _least_length(problem: Problem) -> float:
    """A number of steps that the longest episode is likely to reach."""
    complement, may_end = (
        float(problem.discount.distance),
        np.any(to_host(problem.model.parts.terminal)),
    )
    if may_end or (complement == 0 and problem.horizon is None):
        return 1
    if problem.horizon is not None:
        return problem.horizon
    return 1 if complement == 1 else math.log(TAIL * complement) / math.log1p(-complement)


def _check_length(problem: Problem) -> None:
    complement = problem.discount.complement
    if problem.horizon is not None or is_traced(complement, problem.model.parts.terminal):
        return
    if 0 < complement < 2e-6 and not problem.model.terminal.any():
        raise _too_long()


def verify(problem: Problem, result: Array, visits_from: PerState | None = None) -> None:
    """Raise if `result` is concrete and NaN."""
    if not has_failed(result):
        return
    if problem.horizon is None and problem.discount.near_one and problem.model.is_valid:
        raise problem.underflow_failure() or problem.endless_failure(visits_from) or _too_long()
    raise problem.failure()


def _too_long() -> ConvergenceError:
    return ConvergenceError(
        f"Episodes would run past {_LONGEST_EPISODE:,} steps. Pass a horizon, or use jaxmdp.values."
    )
