"""The operations that algorithms may ask of transition probabilities, however they are stored."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import reduce
from typing import Any, ClassVar, Literal, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Shaped, UInt32

from jaxmdp._src.support.arrays import is_integer, take
from jaxmdp._src.support.types import (
    ActionMask,
    Actions,
    Matrix,
    PerAction,
    PerState,
    Policy,
    pytree,
)

type Term = Callable[..., Array]
"""An elementwise function of a transition's probability and of numbers at its ends."""

type Reduction = Literal["sum", "max"]

type Sampler = Callable[
    [UInt32[Array, "N"], Int[Array, "N"], Int[Array, "N"]],
    tuple[Int[Array, "N"], Float[Array, "N"] | None],
]
"""(random bits, states, actions) -> next states, and the transitions' own rewards if any."""

type Entries = tuple[Int[Array, "E"], Int[Array, "E"], Float[Array, "E"]]
"""The row, next state and probability of each transition. A kernel's rows are s·A + a."""

SHORT_AXIS = 16
"""XLA's CPU backend reduces an axis this short several times faster when it is written out."""


class Kernel(ABC):
    """Transition probabilities P(s' | s, a)."""

    is_dense: ClassVar[bool] = False

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """The numbers of states and of actions."""

    @property
    @abstractmethod
    def width(self) -> int:
        """How many successors are held for each state and action."""

    @abstractmethod
    def fold(
        self, term: Term, there: Shaped[Array, "S"], here: Shaped[Array, "S #A"], how: Reduction
    ) -> Shaped[Array, "S A"]:
        """Reduce `term(P(s' | s, a), there[s'], here[s, a])` over the successors s'."""

    @abstractmethod
    def spread(self, term: Term, here: PerAction, onto: PerState) -> PerState:
        """Add `term(P(s' | s, a), here[s, a])` to `onto[s']`, for every transition."""

    @abstractmethod
    def select(self, actions: Actions) -> Self:
        """The one-action kernel that takes `actions[s]` in each state."""

    @abstractmethod
    def mix(self, weights: PerAction) -> Matrix:
        """Σ_a weights[s, a] P(s' | s, a) as a dense matrix."""

    @property
    def size(self) -> int:
        """The number of entries that one pass visits."""
        return self.shape[0] * self.shape[1] * self.width

    def expect(self, values: PerState) -> PerAction:
        """Σ_s' P(s' | s, a) values[s']."""
        return self.fold(lambda p, there, _: p * there, values, values[:, None], "sum")

    def push(self, mass: PerAction) -> PerState:
        """Σ_(s, a) mass[s, a] P(s' | s, a), the transpose of `expect`."""
        return self.spread(jnp.multiply, mass, jnp.zeros(len(mass), mass.dtype))

    def expect_change(self, term: Callable[[Array], Array], values: PerState) -> PerAction:
        """Σ_s' P(s' | s, a) term(values[s'] − values[s])."""
        return self.fold(
            lambda p, there, here: p * term(there - here), values, values[:, None], "sum"
        )

    def drift(self, values: PerState) -> PerAction:
        """`expect(values) − values` without cancellation, as if rows summed to exactly 1."""
        return self.expect_change(jnp.positive, values)

    def variation(self, values: PerState) -> PerAction:
        """The sum of the sizes of the terms of `drift`, which is the scale of its rounding."""
        return self.expect_change(jnp.abs, values)

    def staying(self) -> PerAction | None:
        """P(s | s, a), if it is at hand without a pass over the kernel."""
        return None

    def sole_successors(self) -> Int[Array, "S A"] | None:
        """The next states, if the storage itself shows that there is only one."""
        return None

    @property
    def has_entries(self) -> bool:
        return type(self).entries is not Kernel.entries

    def entries(self) -> Entries | None:
        """Every stored transition, if the storage lists them. Probabilities may be 0 or repeat."""
        return None

    def row_sums(self) -> PerAction:
        """1 up to rounding. Dividing by this keeps float32 rows from leaking over many steps."""
        return lax.stop_gradient(self.expect(jnp.ones(self.shape[0], float)))

    def weighted(self, policy: Policy) -> "Chain":
        """The chain that `policy` induces, with no work done in advance."""
        if is_integer(policy):
            chosen = self if self.shape[1] == 1 else self.select(policy)
            return Chain(chosen, jnp.ones((self.shape[0], 1), float))
        return Chain(self, policy)

    def collapsed(self, policy: Policy) -> tuple["Kernel", Policy]:
        """A kernel and a policy with the same chain, and with one action if that is smaller."""
        return self, policy

    def under(self, policy: Policy) -> "Chain":
        """The chain that `policy` induces, made ready for many products."""
        kernel, policy = self.collapsed(policy)
        return kernel.weighted(policy).normalized()


class Storage(Kernel):
    """A kernel that a model can hold: one that can also be checked, sampled and cut into blocks."""

    @abstractmethod
    def audit(self) -> tuple[PerAction, ActionMask]:
        """Each row's sum, and whether it is free of negative entries and unknown successors."""

    @abstractmethod
    def row(self, state: int, action: int) -> tuple[np.ndarray, np.ndarray]:
        """The successors and probabilities of one concrete row, to show in an error."""

    @abstractmethod
    def settle(self, totals: PerAction, keep: ActionMask) -> Self:
        """Divide the rows to `keep` by their `totals`, and make the others stay where they are."""

    @abstractmethod
    def mean_reward(self, payoffs: Any) -> PerAction:
        """The expectation of rewards given for each transition, laid out like this kernel."""

    @abstractmethod
    def merge(self, weights: PerAction) -> Self:
        """The one-action kernel Σ_a weights[s, a] P(s' | s, a), stored as this one is."""

    @abstractmethod
    def sampler(self, payoffs: Any) -> Sampler:
        """Build the tables from which successors, and their `payoffs` if any, are drawn."""

    @abstractmethod
    def block(self, states: Int[Array, "N"]) -> Kernel:
        """The rows of some consecutive `states`, of which the last may be repeated."""


@pytree
class Chain:
    """The Markov chain P(s' | s) = Σ_a weights[s, a] kernel(s' | s, a)."""

    kernel: Kernel
    weights: PerAction

    def normalized(self) -> "Chain":
        totals = lax.stop_gradient(self.average(self.kernel.row_sums()))
        return Chain(self.kernel, self.weights / totals[:, None])

    def average(self, table: PerAction) -> PerState:
        return over_actions("sum", jnp.multiply, self.weights, table)

    def expect(self, values: PerState) -> PerState:
        return self.average(self.kernel.expect(values))

    def push(self, mass: PerState) -> PerState:
        return self.kernel.push(self.weights * mass[:, None])

    def drift(self, values: PerState) -> PerState:
        return self.average(self.kernel.drift(values))

    def net_inflow(self, mass: PerState) -> PerState:
        """`push(mass) − mass`, with no mass gained or lost to rounding.

        Each flow is split into a whole number of units, which add up exactly, and a remainder.
        """
        exponent = jnp.frexp(jnp.abs(mass).sum())[1] - (jnp.finfo(mass.dtype).nmant - 2)
        unit = jnp.ldexp(jnp.ones((), mass.dtype), jnp.maximum(exponent, -1000))
        flows = self.weights * mass[:, None]

        def whole(flow: Array) -> Array:
            return unit * jnp.rint(flow / unit)

        def net(part: Callable[[Array], Array]) -> PerState:
            inflow = self.kernel.spread(lambda p, here: part(p * here), flows, jnp.zeros_like(mass))
            outflow = self.kernel.fold(lambda p, _, here: part(p * here), mass, flows, "sum")
            return inflow - outflow.sum(axis=1)

        return net(whole) + net(lambda flow: flow - whole(flow))

    def entries(self) -> Entries | None:
        """States, next states and probabilities, if the kernel lists them. Repeats add up."""
        if (entries := self.kernel.entries()) is None:
            return None
        rows, next_states, probabilities = entries
        weights = take(self.weights.ravel(), rows)
        return rows // self.kernel.shape[1], next_states, weights * probabilities

    def matrix(self) -> Matrix:
        return self.kernel.mix(self.weights)


def over_actions(how: Reduction, term: Term, *tables: Shaped[Array, "S A"]) -> Shaped[Array, "S"]:
    """Reduce the elementwise `term(*tables)` over actions, without storing it."""
    num_actions = tables[0].shape[-1]
    if num_actions > SHORT_AXIS:
        return getattr(term(*tables), how)(axis=-1)
    return combine([term(*(table[..., a] for table in tables)) for a in range(num_actions)], how)


def combine(terms: list[Array], how: Reduction) -> Array:
    return reduce(jnp.add if how == "sum" else jnp.maximum, terms)
