"""What a model asks of its kernel: checks, terminal states, one action at a time, and samples."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from jaxmdp._src.kernels.categorical import Categorical
from jaxmdp._src.kernels.kernel import Chain, Kernel, Sampler
from jaxmdp._src.support.types import ActionMask, Actions, PerAction, PerState, pytree

_ROWS_AT_ONCE = 64


class Storage(Kernel):
    """A kernel that a model can hold.

    A new one is a `@pytree` subclass with `shape`, `expect` and `push`. Everything else has a
    default that is built on those, or that refuses clearly.
    """

    def describe(self) -> str:
        """A few words for a model's `repr`."""
        return type(self).__name__

    def audit(self) -> tuple[PerAction, ActionMask]:
        """Each row's sum, and whether it is free of negative entries and unknown successors."""
        ones = jnp.ones(self.shape[0], float)
        return self.expect(ones), self.fold(lambda p, *_: -p, ones, ones[:, None], "max") <= 0

    def cleaned(self) -> Storage:
        """This with `clean_probabilities` applied, or itself if that would change nothing."""
        return self

    def row_lengths(self) -> Int[Array, "S A"] | int:
        """At least the number of non-zero entries in each row. Each may have been rounded."""
        return self.width

    def row(self, state: int, action: int) -> tuple[np.ndarray, np.ndarray]:
        """The successors and probabilities of one concrete row, to show in an error."""
        return np.arange(self.shape[0]), np.asarray(self._row(state, action))

    def fault(self, state: int, action: int) -> str | None:
        """What is wrong with one concrete row, apart from its sum, in words for an error."""
        return bad_entry(*self.row(state, action), self.shape[0], "state")

    def settle(self, totals: PerAction, keep: ActionMask) -> Storage:
        """Divide the rows to `keep` by their `totals`, and make the others stay where they are."""
        return Settled(self, jnp.where(keep, totals, 0))

    def mean_reward(self, payoffs: Any) -> PerAction:
        """The expectation of rewards given for each transition, laid out like this kernel."""
        raise ValueError(f"A {self.describe()} model takes no reward for each transition.")

    def select(self, actions: Actions) -> Storage:
        return self.merge((actions[:, None] == jnp.arange(self.shape[1])[None]).astype(float))

    def merge(self, weights: PerAction) -> Storage:
        """The one-action kernel Σ_a weights[s, a] P(s' | s, a)."""
        return Merged(Chain(self, weights))

    def sampler(self, payoffs: Any) -> Sampler:
        """Build the tables from which successors, and their `payoffs` if any, are drawn."""

        def draw(lane: tuple[Array, Array, Array]) -> Array:
            bits, state, action = lane
            row = Categorical.of_rows(lax.stop_gradient(self._row(state, action))[None])
            return row.draw(bits[None], jnp.zeros(1, jnp.int32))[0]

        return lambda *lanes: (lax.map(draw, lanes, batch_size=_ROWS_AT_ONCE), None)

    def draw(self, bits: Array, state: Array, action: Array, payoffs: Any) -> tuple[Array, Any]:
        """One sample. A kernel whose `sampler` builds tables overrides this to read one row."""
        lanes = self.sampler(payoffs)(bits[None], state[None], action[None])
        return lanes[0][0], None if lanes[1] is None else lanes[1][0]

    def block(self, states: Int[Array, "N"]) -> Kernel:
        """The rows of some consecutive `states`, of which the last may be repeated."""
        raise ValueError(
            f"The states of this model ({self.describe()}) cannot be split over devices. "
            "Leave out mesh."
        )

    def _row(self, state: Array | int, action: Array | int) -> PerState:
        return self.push(jnp.zeros(self.shape, float).at[state, action].set(1))


def bad_entry(targets: np.ndarray, chances: np.ndarray, count: int, kind: str) -> str | None:
    """The first fault of a distribution over `count` targets of some `kind`."""
    for target, chance in zip(targets.tolist(), chances.tolist(), strict=True):
        if chance and not 0 <= target < count:
            return f"lead to {kind} {target}, but {kind}s run from 0 to {count - 1}"
        if not chance >= 0:
            name = "next state" if kind == "state" else kind
            return f"give {name} {target} the probability {chance}. It must not be negative or NaN"
    return None


@pytree
class Merged(Storage):
    """A chain as a kernel with one action."""

    chain: Chain

    @property
    def shape(self) -> tuple[int, int]:
        return self.chain.kernel.shape[0], 1

    @property
    def size(self) -> int:
        return self.chain.kernel.size

    def describe(self) -> str:
        return Storage.describe(self.chain.kernel)  # type: ignore[arg-type]

    def expect(self, values: PerState) -> PerAction:
        return self.chain.expect(values)[:, None]

    def push(self, mass: PerAction) -> PerState:
        return self.chain.push(mass[:, 0])

    def best_successor(self, scores: Int[Array, "S"]) -> Int[Array, "S A"]:
        return self.chain.best_successor(scores)[:, None]


@pytree
class Settled(Storage):
    """A kernel whose rows are divided by their sums, or replaced by staying put."""

    kernel: Storage
    totals: PerAction
    """What each row is divided by, and 0 where it stays put."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.kernel.shape

    @property
    def width(self) -> int:
        return self.kernel.width

    @property
    def size(self) -> int:
        return self.kernel.size

    def describe(self) -> str:
        return self.kernel.describe()

    def expect(self, values: PerState) -> PerAction:
        return jnp.where(self._moves, self.kernel.expect(values) / self._divisors, values[:, None])

    def push(self, mass: PerAction) -> PerState:
        moved = self.kernel.push(jnp.where(self._moves, mass / self._divisors, 0))
        return moved + jnp.where(self._moves, 0, mass).sum(axis=1)

    def variation(self, values: PerState) -> PerAction:
        return jnp.where(self._moves, self.kernel.variation(values) / self._divisors, 0)

    def drift(self, values: PerState) -> PerAction:
        return jnp.where(self._moves, self.kernel.drift(values) / self._divisors, 0)

    def best_successor(self, scores: Int[Array, "S"]) -> Int[Array, "S A"]:
        return jnp.where(self._moves, self.kernel.best_successor(scores), scores[:, None])

    def audit(self) -> tuple[PerAction, ActionMask]:
        return self.expect(jnp.ones(self.shape[0], float)), self.kernel.audit()[1] | ~self._moves

    def settle(self, totals: PerAction, keep: ActionMask) -> Settled:
        return Settled(self.kernel, jnp.where(keep, totals * self.totals, 0))

    def select(self, actions: Actions) -> Settled:
        totals = jnp.take_along_axis(self.totals, actions[:, None], 1, mode="clip")
        return Settled(self.kernel.select(actions), totals)

    def sampler(self, payoffs: Any) -> Sampler:
        draw = self.kernel.sampler(payoffs)

        def sample(bits: Array, states: Array, actions: Array) -> tuple[Array, Array | None]:
            drawn, paid = draw(bits, states, actions)
            return jnp.where(self._moves[states, actions], drawn, states), paid

        return sample

    def draw(self, bits: Array, state: Array, action: Array, payoffs: Any) -> tuple[Array, Any]:
        drawn, paid = self.kernel.draw(bits, state, action, payoffs)
        return jnp.where(jnp.asarray(self.totals)[state, action] > 0, drawn, state), paid

    @property
    def _moves(self) -> ActionMask:
        return jnp.asarray(self.totals) > 0

    @property
    def _divisors(self) -> PerAction:
        return jnp.where(self._moves, self.totals, 1)
