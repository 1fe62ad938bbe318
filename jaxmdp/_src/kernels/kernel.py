"""The operations that algorithms may ask of transition probabilities, however they are stored."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import reduce
from typing import ClassVar, Literal

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Shaped, UInt32

from jaxmdp._src.support.arrays import is_integer, take
from jaxmdp._src.support.types import (
    Actions,
    Matrix,
    PerAction,
    PerState,
    Policy,
    StateMask,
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
    """Transition probabilities P(s' | s, a), as a linear operator and its transpose.

    The methods after `select` are capabilities. Their defaults use only `expect` and `push`, and a
    kernel overrides those that its storage makes quicker or more accurate.
    """

    is_dense: ClassVar[bool] = False

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """The numbers of states and of actions."""

    @abstractmethod
    def expect(self, values: PerState) -> PerAction:
        """Σ_s' P(s' | s, a) values[s']."""

    @abstractmethod
    def push(self, mass: PerAction) -> PerState:
        """Σ_(s, a) mass[s, a] P(s' | s, a), the transpose of `expect`."""

    @abstractmethod
    def select(self, actions: Actions) -> Kernel:
        """The one-action kernel that takes `actions[s]` in each state."""

    @property
    def width(self) -> int:
        """How many terms `expect` adds up for each state and action."""
        return self.shape[0]

    @property
    def size(self) -> int:
        """The work of one product, counted in multiplications."""
        return self.shape[0] * self.shape[1] * self.width

    def row_sums(self) -> PerAction:
        """1 up to rounding. Dividing by this keeps float32 rows from leaking over many steps."""
        return lax.stop_gradient(self.expect(jnp.ones(self.shape[0], float)))

    def drift(self, values: PerState) -> PerAction:
        """Σ_s' P(s' | s, a) (values[s'] − values[s]), as if each row summed to exactly 1."""
        return self.expect(values) - self.expect(jnp.ones_like(values)) * values[:, None]

    def variation(self, values: PerState) -> PerAction:
        """The total size of the terms that `drift` adds up, which is the scale of its rounding."""
        return self.expect(jnp.abs(values)) + jnp.abs(values)[:, None]

    def net_inflow(self, weights: PerAction, mass: PerState) -> PerState:
        """What flows into each state less what flows out: the transpose of an averaged `drift`."""
        flows = weights * mass[:, None]
        return self.push(flows) - (flows * self.expect(jnp.ones_like(mass))).sum(axis=1)

    def staying(self) -> PerAction | None:
        """P(s | s, a), if it is at hand without a pass over the kernel."""
        return None

    def absorbing_states(self) -> StateMask:
        """Some of the states that the first action never leaves, if they are quick to find."""
        return jnp.zeros(self.shape[0], bool)

    def sole_successors(self) -> Int[Array, "S A"] | None:
        """The next states, if the storage itself shows that there is only one."""
        return None

    @property
    def has_entries(self) -> bool:
        return type(self).entries is not Kernel.entries

    def entries(self) -> Entries | None:
        """Every stored transition, if the storage lists them. Probabilities may be 0 or repeat."""
        return None

    def best_successor(self, scores: Int[Array, "S"]) -> Int[Array, "S A"]:
        """The highest of the non-negative `scores` that each state and action can move to."""
        return self.fold(
            lambda p, there, _: jnp.where(p > 0, there, 0), scores, scores[:, None], "max"
        )

    def crossing(self, labels: Shaped[Array, "S"]) -> PerAction:
        """Positive where a move may change the label, and 0 elsewhere.

        Its derivative reaches only the probabilities of such moves, even if that derivative is NaN.
        """
        return self.fold(lambda p, x, y: jnp.where(x != y, p, 0), labels, labels[:, None], "sum")

    def best_other_successor(self, scores: Int[Array, "S"]) -> Int[Array, "S A"]:
        """`best_successor`, passing over the state itself if that is cheap."""
        return self.best_successor(scores)

    def fold(
        self, term: Term, there: Shaped[Array, "S"], here: Shaped[Array, "S #A"], how: Reduction
    ) -> Shaped[Array, "S A"]:
        """Reduce `term(P(s' | s, a), there[s'], here[s, a])` over the successors s'.

        This, `spread` and `mix` visit every transition. By default that takes S products.
        """

        def column(state: Array | int) -> Array:
            return term(self._column(state), jnp.asarray(there)[state], here)

        return lax.fori_loop(
            1, self.shape[0], lambda state, total: combine([total, column(state)], how), column(0)
        )

    def spread(self, term: Term, here: PerAction, onto: PerState) -> PerState:
        """Add `term(P(s' | s, a), here[s, a])` to `onto[s']`, for every transition."""
        states = jnp.arange(self.shape[0])
        return onto + lax.map(lambda state: term(self._column(state), here).sum(), states)

    def mix(self, weights: PerAction) -> Matrix:
        """Σ_a weights[s, a] P(s' | s, a) as a dense matrix."""
        return lax.map(Chain(self, weights).expect, jnp.eye(self.shape[0])).T

    def _column(self, next_state: Array | int) -> PerAction:
        return self.expect((jnp.arange(self.shape[0]) == next_state).astype(float))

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
        """`push(mass) − mass`, as if rows summed to exactly 1."""
        return self.kernel.net_inflow(self.weights, mass)

    def best_successor(self, scores: Int[Array, "S"]) -> Int[Array, "S"]:
        return jnp.where(self.weights > 0, self.kernel.best_successor(scores), 0).max(axis=1)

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
