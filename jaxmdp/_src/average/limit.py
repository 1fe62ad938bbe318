"""The limiting matrix P*, which is the limit of the averages of the powers of P.

No power is ever formed. The chain starts afresh whenever it reaches an anchor, so everything here
is a linear solve for what happens until then: the regenerative method.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Int

from jaxmdp._src.average.classes import Classes
from jaxmdp._src.kernels import Chain, Kernel
from jaxmdp._src.linear import Discount, System, factor, solve
from jaxmdp._src.support.arrays import take
from jaxmdp._src.support.checks import poison
from jaxmdp._src.support.float64 import rarely
from jaxmdp._src.support.reductions import all_of, any_of
from jaxmdp._src.support.types import Count, Flag, PerState, Policy

_MOST_VISITS = 1e3
"""An anchor is replaced if another state of its class is visited this many times as often."""
_MOST_ATTEMPTS = 4
_GLANCE_STEPS = 32
_SURVEY_STEPS = 1e7, 1e60
"""How long the chain runs to find its most visited states: at first, and if that failed."""
_SURVEY_SLACK = 1e-3


@dataclass(frozen=True)
class LimitingMatrix:
    """P* as an operator."""

    chain: Chain
    classes: Classes
    until_anchor: Callable[..., PerState]
    """`solve`, for the totals before the chain first reaches an anchor."""
    stationary: PerState
    """The stationary distribution of every class, side by side."""

    @classmethod
    def of(
        cls, kernel: Kernel, policy: Policy, classes: Classes, *, may_factor: bool = True
    ) -> "LimitingMatrix":
        kernel, policy = kernel.collapsed(policy)
        chain, anchors = kernel.under(policy), classes.anchors.astype(float)
        system = System(kernel, policy, Discount(jnp.ones(()), jnp.zeros(())), classes.anchors)
        until_anchor = partial(solve, system, factors=factor(system) if may_factor else None)
        # The visits between one stay at an anchor and the next are in stationary proportion.
        visits = anchors + until_anchor(chain.push(anchors), transpose=True)
        return cls(chain, classes, until_anchor, visits / classes.total(visits))

    def push(self, mass: PerState) -> PerState:
        """mass P*: where it is in the long run."""

        def in_each_class() -> PerState:
            visits = self.until_anchor(mass, transpose=True)
            arrivals = jnp.where(self.classes.anchors, mass + self.chain.push(visits), 0)
            return self.classes.total(arrivals)

        in_only_class = jnp.full_like(mass, mass.sum())
        return self.stationary * lax.cond(
            self.classes.are_several, in_each_class, lambda: in_only_class
        )

    def gain_and_bias(self, rewards: PerState, sign: ArrayLike = -1) -> tuple[PerState, PerState]:
        """g = P* r and h = u − P* u, where u is the total of r − g until an anchor.

        With |r| and a `sign` of 1, the same sums give the sizes of the terms of g and h.
        """

        # The three solves share a loop, so that the solver is compiled once.
        def stage(given: PerState, k: Int[Array, ""]) -> tuple[PerState, PerState]:
            is_mean, nothing = k != 1, jnp.zeros_like(given)
            base, rhs = lax.cond(is_mean, self._split_mean, lambda x: (nothing, x), given)
            needs_solve = ~is_mean | self.classes.are_several
            found = base + lax.cond(needs_solve, self.until_anchor, jnp.zeros_like, rhs)
            return jnp.where(is_mean, given + sign * found, found), found

        bias, found = lax.scan(stage, rewards, jnp.arange(3))
        return found[0], bias

    def _split_mean(self, values: PerState) -> tuple[PerState, PerState]:
        """A base and a right-hand side, with P* values = base + until_anchor(rhs).

        The base is the smallest in size of the class means that a state can reach. So the sum does
        not cancel, and it is exact where those means are all equal.
        """
        means = self.classes.total(self.stationary * values)
        # A second pass makes the mean of a constant exact.
        means += self.classes.total(self.stationary * (values - means))

        def with_several() -> tuple[PerState, PerState]:
            base = take(means, self.classes.lowest_reachable(self.chain, jnp.abs(means)))
            return base, self.chain.drift(base)

        return lax.cond(
            self.classes.are_several, with_several, lambda: (means, jnp.zeros_like(means))
        )


class Anchored[T](NamedTuple):
    result: T
    classes: Classes
    stationary: PerState


type _Attempt = tuple[Anchored, Flag, Count, Count]
"""What was found, whether its anchors are good, and the attempts and surveys made."""


def with_good_anchors[T](
    read: Callable[[LimitingMatrix], T], like: T, kernel: Kernel, policy: Policy, guess: PerState
) -> Anchored[T]:
    """`read` the limiting matrix, in float64 and with no derivative. Its result is shaped `like`.

    The bias loses as many digits as the wait for an anchor has, and against a drift that wait is
    exponentially long. So each anchor must be a much visited state of its class. It is taken from a
    `guess` at the stationary distributions, which may be 0, or failing that from a survey. Then it
    is checked.
    """
    kernel, policy = kernel.collapsed(policy)
    chain = kernel.under(policy)
    unanchored = Classes.of(kernel, policy)
    recurrent = unanchored.recurrent.astype(float)
    if kernel.is_dense or kernel.has_entries:
        # A few steps usually show the drift. Where they mislead, a direct solve soon says so.
        steps = jnp.where(any_of(guess), 0, _GLANCE_STEPS)
        guess = jnp.where(any_of(guess), guess, recurrent)
        guess = lax.fori_loop(0, steps, lambda _, mass: mass + chain.push(mass), guess)

    def attempt(state: _Attempt) -> _Attempt:
        last, _, attempts, surveys = state
        is_known = unanchored.total(recurrent * last.stationary) > 0
        is_lost = ~all_of(is_known | (unanchored.total(recurrent) == 1))
        arguments = kernel, policy, recurrent, surveys == 0
        scores = rarely(is_lost, _survey, *arguments, otherwise=last.stationary)
        classes = unanchored.anchored_at_highest(jnp.where(is_lost, scores, last.stationary))
        limit = LimitingMatrix.of(kernel, policy, classes)
        at_anchor = classes.total(classes.anchors * limit.stationary)
        is_good = all_of(limit.stationary <= _MOST_VISITS * at_anchor)
        found = Anchored(read(limit), classes, limit.stationary)
        return found, is_good, attempts + 1, surveys + is_lost

    def is_worth_repeating(state: _Attempt) -> Flag:
        last, is_good, attempts, surveys = state
        has_lead = all_of(jnp.isfinite(last.stationary)) | (surveys < len(_SURVEY_STEPS))
        return ~is_good & has_lead & (attempts < _MOST_ATTEMPTS)

    start = Anchored(like, unanchored, guess), jnp.bool_(False), jnp.int32(0), jnp.int32(0)
    found, is_good, *_ = lax.while_loop(is_worth_repeating, attempt, start)
    return found._replace(result=poison(found.result, is_good))


def _survey(kernel: Kernel, policy: Policy, recurrent: PerState, is_first: Flag) -> PerState:
    """Roughly how often each state is visited in a long run."""
    leak = 1 / jnp.where(is_first, *_SURVEY_STEPS)
    system = System(kernel, policy, Discount(1 - leak, leak))
    return solve(system, recurrent / recurrent.sum(), transpose=True, slack=_SURVEY_SLACK)
