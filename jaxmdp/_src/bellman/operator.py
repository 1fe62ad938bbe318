"""The Bellman operator, hard or soft: looking one step ahead, and choosing an action."""

import math
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmdp._src.kernels import Kernel
from jaxmdp._src.kernels.kernel import SHORT_AXIS, combine, over_actions
from jaxmdp._src.linear import Discount
from jaxmdp._src.support.arrays import is_integer
from jaxmdp._src.support.derivatives import recomputed, with_derivative
from jaxmdp._src.support.reductions import max_and_argmax
from jaxmdp._src.support.types import (
    ActionMask,
    Actions,
    PerAction,
    PerState,
    Policy,
    Scalar,
    StateMask,
    pytree,
)


def average(policy: Policy, table: PerAction) -> PerState:
    """Σ_a π(a | s) table[s, a], for a finite table."""
    if not is_integer(policy):
        return over_actions("sum", jnp.multiply, policy, table)
    if table.shape[1] == 1:
        return table[:, 0]
    if table.shape[1] > SHORT_AXIS:
        return jnp.take_along_axis(table, policy[:, None], axis=1, mode="clip")[:, 0]
    return combine([jnp.where(policy == a, table[:, a], 0) for a in range(table.shape[1])], "sum")


def _mask(legal: ActionMask, table: PerAction) -> PerAction:
    return jnp.where(legal, table, -jnp.inf)


def _stored(legal: ActionMask, table: PerAction) -> PerAction:
    """Computed twice, an entry can round two ways, and then none would equal the largest."""
    return lax.optimization_barrier(_mask(legal, table))


def first_best(table: PerAction, legal: ActionMask) -> Actions:
    """The first best action. Unlike `jnp.argmax`, these forms run as vector code on a CPU."""
    last = table.shape[1] - 1
    if last >= SHORT_AXIS:
        table, dtype = _stored(legal, table), jnp.float32 if last < 2**24 else jnp.int32
        is_best = legal & (table >= table.max(axis=1, keepdims=True))
        ranks = jnp.arange(last, -1, -1, dtype=dtype)[None]
        return last - jnp.where(is_best, ranks, 0).max(axis=1).astype(jnp.int32)
    peak, actions = jnp.full(len(table), -jnp.inf), jnp.zeros(len(table), jnp.int32)
    for action in range(last, -1, -1):
        is_best = legal[:, action] & (table[:, action] >= peak)
        peak = jnp.where(is_best, table[:, action], peak)
        actions = jnp.where(is_best, action, actions)
    return actions


@pytree
class Bellman:
    """(TV)(s) = best(lookahead(V))(s): a maximum, or with a temperature τ log Σ exp(· / τ).

    Without a temperature its policies are actions (S,); with one, probabilities (S, A).
    """

    kernel: Kernel
    rewards: PerAction
    discount: Discount
    legal: ActionMask
    terminal: StateMask
    temperature: Scalar | None = None
    row_sums: PerAction | None = None

    @property
    def is_soft(self) -> bool:
        return self.temperature is not None

    def confined(self, safe: ActionMask | None) -> "Bellman":
        """The problem on the `safe` actions. A state that has none takes any one, for nothing."""
        if safe is None:
            return self
        doomed, actions = ~safe.any(axis=1, keepdims=True), jnp.arange(safe.shape[1])[None]
        legal = jnp.where(doomed, actions == self.legal.argmax(axis=1)[:, None], safe)
        return replace(self, rewards=jnp.where(doomed, 0, self.rewards), legal=legal)

    def normalized(self) -> "Bellman":
        """Float32 rows miss 1 by a rounding, which would add up along a path of many steps."""
        return replace(self, row_sums=self.kernel.row_sums())

    @recomputed
    def lookahead(self, values: PerState) -> PerAction:
        """r + γPV for every action, masked or not."""
        return self.rewards + self._discounted(self.kernel.expect(values))

    def advantages(self, values: PerState, rewards: PerAction | None = None) -> PerAction:
        """r + γPV − V, in a form in which the size of V does not cancel."""
        rewards = self.rewards if rewards is None else rewards
        leak = self.discount.complement * values[:, None]
        table = rewards + self._discounted(self.kernel.drift(values)) - leak
        # Stored once, a long table's look-ups fuse with its sum, which saves a pass for each.
        return lax.optimization_barrier(table) if table.shape[1] > SHORT_AXIS else table

    def centred_advantages(self, centre: Scalar, values: PerState) -> PerAction:
        """Of V = centre + values, by one plain product. They err by a rounding of `values`."""
        here = values + self.discount.complement * centre
        return self.rewards + self._discounted(self.kernel.expect(values)) - here[:, None]

    def _discounted(self, table: PerAction) -> PerAction:
        return self.discount.gamma * (table if self.row_sums is None else table / self.row_sums)

    @property
    def arithmetic_error(self) -> float:
        """Of a float64 advantage, relative to the total size of its terms."""
        return (2 + math.log2(self.kernel.width) / 2) * float(np.finfo(np.float64).eps)

    def rounding(self, values: PerState, epsilon: float, *, crude: bool = False) -> PerAction:
        """How far rounding can move each advantage, if the model is held to within `epsilon`.

        A `crude` figure saves a pass over the kernel, but is on the scale of the largest values.
        """
        variation = jnp.ptp(values) if crude else self.kernel.variation(values)
        terms = jnp.abs(self.rewards) + self.discount.gamma * variation
        terms += self.discount.complement * jnp.abs(values)[:, None]
        return (2 * epsilon + self.arithmetic_error) * terms

    def masked(self, table: PerAction) -> PerAction:
        return _mask(self.legal, table)

    def largest(self, table: PerAction) -> PerState:
        if table.shape[1] > SHORT_AXIS:
            return _stored(self.legal, table).max(axis=1)
        return over_actions("max", _mask, self.legal, table)

    def argmax(self, table: PerAction) -> Actions:
        return first_best(table, self.legal)

    def best(self, table: PerAction) -> PerState:
        """The value of choosing well. A terminal state earns no entropy."""
        largest = self.largest(table)
        if self.temperature is None:
            return largest
        soft = lax.stop_gradient(largest) + self.temperature * self._logits(table)[1]
        return jnp.where(self.terminal, largest, soft)

    def choose(self, table: PerAction) -> Policy:
        return jnp.exp(self.log_policy(table)) if self.is_soft else self.argmax(table)

    def log_policy(self, table: PerAction) -> PerAction:
        """The logarithm of the soft policy, which stays finite where the policy underflows."""
        logits, log_total = self._logits(table)
        return self.masked(logits - log_total[:, None])

    def improve(self, table: PerAction, policy: Policy, margin: PerState | Scalar) -> Policy:
        """`choose`, except that a hard choice changes only for a gain of more than `margin`."""
        if self.is_soft:
            return self.choose(table)
        gains = self.largest(table) > average(policy, table) + margin
        return jnp.where(gains, self.argmax(table), policy)

    def greedy(self, table: PerAction, policy: Policy, margin: Scalar) -> tuple[PerState, Policy]:
        """`best` and `improve`, in one pass over a long table, which then need not be stored."""
        if self.is_soft or table.shape[1] <= SHORT_AXIS:
            improved = self.improve(self.masked(table), policy, margin)
            return self.best(table) if self.is_soft else average(improved, table), improved
        is_own = jnp.arange(table.shape[1], dtype=policy.dtype)[None] == policy[:, None]
        best, actions = max_and_argmax(self.masked(jnp.where(is_own, table + margin, table)))
        return best - jnp.where(actions == policy, margin, 0), actions

    def earned(self, table: PerAction, policy: Policy) -> PerState:
        """The value of following `policy` for one step, entropy included."""
        if self.temperature is None or is_integer(policy):
            return average(policy, table)
        return average(policy, table) + self.temperature * jnp.where(
            self.terminal, 0, entropy(policy)
        )

    def _logits(self, table: PerAction) -> tuple[PerAction, PerState]:
        """Logits whose largest is 0, and the logarithm of the sum of their exponentials."""
        assert self.temperature is not None
        # Computed twice, a huge entry could round differently, and differ from its own peak.
        table = lax.optimization_barrier(table)
        peak = lax.stop_gradient(self.largest(table))
        logits = self.masked((table - peak[:, None]) / self.temperature)
        # Leaving out the 1 of the best action keeps the tiny entropy of a nearly certain choice.
        weights, is_peak = jnp.exp(logits), (logits == 0).astype(logits.dtype)
        rest = over_actions("sum", jnp.subtract, weights, is_peak)
        return logits, jnp.log1p(rest + (over_actions("sum", jnp.positive, is_peak) - 1))


def entropy(policy: PerAction) -> PerState:
    """−Σ π log π. A probability that rounds to 1 gets its logarithm from the others."""
    is_major, is_minor = policy > 0.5, (policy > 0) & (policy <= 0.5)
    minor = jnp.where(is_minor, policy, 0)
    rest = over_actions("sum", jnp.positive, minor)
    major = over_actions("sum", jnp.multiply, is_major, policy)
    log_major = jnp.log1p(-jnp.where(major > 0, rest, 0))
    logs = jnp.log(jnp.where(policy > 0, policy, 1))
    precise = -major * log_major - over_actions("sum", jnp.multiply, minor, logs)
    return with_derivative(precise, -(policy * logs).sum(axis=1))
