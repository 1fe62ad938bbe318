"""The expansion of V near γ = 1, whose first two terms are the gain and the bias.

P* is the limit of the averages of the powers of P. No power is ever formed: everything here is a
solve for what happens before the chain first reaches an anchor, one state in each recurrent class.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxmdp._src.kernels import Chain, Kernel
from jaxmdp._src.kernels.graph import best_reachable, class_roots, classes_of
from jaxmdp._src.linear import Discount, System, factor, solve
from jaxmdp._src.support.arrays import take
from jaxmdp._src.support.types import ActionMask, PerState, Policy, StateMask, pytree

_SURVEY_STEPS = 1e7
"""How long the chain runs when looking for the most visited states."""
_SURVEY_SLACK = 1e-3


@pytree
class Classes:
    """The recurrent classes of a chain."""

    recurrent: StateMask
    anchors: StateMask
    labels: Int[Array, "S"]
    """The number of each state's class. A transient state has that of a class it can reach."""

    @classmethod
    def of(cls, kernel: Kernel, policy: Policy) -> "Classes":
        """This needs float64, and has no derivative."""
        kernel, policy = kernel.collapsed(policy)
        chain, num_states = kernel.under(policy), kernel.shape[0]
        roots = class_roots(chain)
        recurrent = classes_of(chain, roots)
        labels = best_reachable(chain, jnp.argsort(roots).astype(jnp.int32))
        # A solve loses as many digits as the wait for an anchor has, and against a drift that wait
        # is exponentially long. So each anchor is the most visited state of its class.
        leak = jnp.asarray(1 / _SURVEY_STEPS)
        survey = System(kernel, policy, Discount(1 - leak, leak), None, None)
        visits = solve(
            survey,
            recurrent.astype(float) / recurrent.sum(dtype=float),
            transpose=True,
            slack=_SURVEY_SLACK,
        )
        visits = jnp.where(recurrent, jnp.nan_to_num(visits), -jnp.inf)

        def is_highest(scores: Array) -> StateMask:
            return scores == take(jax.ops.segment_max(scores, labels, num_states), labels)

        anchors = is_highest(jnp.where(is_highest(visits), jnp.arange(num_states), -1))
        return cls(recurrent, anchors, labels)

    def exits(self, kernel: Kernel) -> ActionMask:
        """The actions that leave a class, if there are other classes that they could join it to."""
        labels = jnp.where(self.recurrent, self.labels, -1)
        leaves = kernel.fold(
            lambda p, there, here: (p > 0) & (there != here), labels, labels[:, None], "max"
        )
        return leaves & self.recurrent[:, None] & (self.anchors.sum() > 1)

    def total(self, amounts: PerState) -> PerState:
        """For each state, the sum of `amounts` over the states with its label."""
        return take(jax.ops.segment_sum(amounts, self.labels, len(amounts)), self.labels)


@dataclass(frozen=True)
class Limit:
    """P* as an operator."""

    chain: Chain
    classes: Classes
    until_anchor: Callable[..., PerState]
    """`solve`, for the totals before the chain first reaches an anchor."""
    stationary: PerState
    """The stationary distribution of every class, side by side."""

    @classmethod
    def of(cls, kernel: Kernel, policy: Policy, classes: Classes, *, is_alone: bool) -> "Limit":
        """Unless it `is_alone`, a sparse chain gets no dense factors: a batch would keep many."""
        kernel, policy = kernel.collapsed(policy)
        chain, anchors = kernel.under(policy), classes.anchors.astype(float)
        system = System(
            kernel, policy, Discount(jnp.ones(()), jnp.zeros(())), classes.anchors, None
        )
        factors = factor(system) if is_alone or kernel.is_dense else None
        until_anchor = partial(solve, system, factors=factors)
        # The visits between one stay at an anchor and the next are in stationary proportion.
        visits = anchors + until_anchor(chain.push(anchors), transpose=True)
        return cls(chain, classes, until_anchor, visits / classes.total(visits))

    def class_means(self, values: PerState) -> PerState:
        """P* values on the recurrent states."""
        return self.classes.total(self.stationary * values)

    def expect(self, values: PerState) -> PerState:
        """P* values. It is exactly constant on a class, and everywhere if there is only one."""
        means = self.class_means(values)
        return means + self.until_anchor(self.chain.drift(means))

    def push(self, mass: PerState) -> PerState:
        """mass P*: where it is in the long run."""
        visits = self.until_anchor(mass, transpose=True)
        arrivals = jnp.where(self.classes.anchors, mass + self.chain.push(visits), 0)
        return self.stationary * self.classes.total(arrivals)

    def expansion(self, rewards: PerState, terms: int) -> Float[Array, "terms S"]:
        """The y_k of γV = y_0 / ρ + y_1 + y_2 ρ + ..., with ρ = (1 − γ) / γ.

        y_0 = P* r is the gain and y_1 the bias. After y_0 each has P* y = 0, and
        (I − P) y_1 = r − y_0, (I − P) y_2 = −y_1, and so on.
        """

        def step(uncentred: PerState, k: Int[Array, ""]) -> tuple[PerState, PerState]:
            mean = self.expect(uncentred)
            centred = uncentred - mean
            rhs = jnp.where(k == terms - 1, 0, jnp.where(k == 0, centred, -centred))
            return self.until_anchor(rhs), jnp.where(k == 0, mean, centred)

        return lax.scan(step, rewards, jnp.arange(terms))[1]
