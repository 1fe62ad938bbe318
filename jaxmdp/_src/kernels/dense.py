"""Transitions held as a full array."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import optimization_barrier
from jaxtyping import Array, Float, Int, Shaped

from jaxmdp._src.kernels.categorical import Categorical, draw_one
from jaxmdp._src.kernels.enumerated import Enumerated
from jaxmdp._src.kernels.kernel import (
    SHORT_AXIS,
    Kernel,
    Reduction,
    Sampler,
    Term,
    combine,
)
from jaxmdp._src.kernels.storage import Storage
from jaxmdp._src.support.arrays import divide_rows, is_integer, matmul, namespace, sum_rows, take
from jaxmdp._src.support.derivatives import with_derivative
from jaxmdp._src.support.probabilities import clean_probabilities, is_clean
from jaxmdp._src.support.types import (
    ActionMask,
    Actions,
    Matrix,
    PerAction,
    PerState,
    Policy,
    pytree,
)

_WORTH_THREADS = 512
"""Up to this many states, a product beats the reduction that XLA would hand to its threads."""


@pytree
class Dense(Enumerated, Storage):
    probabilities: Float[Array, "S A S"]

    is_dense: ClassVar[bool] = True

    @property
    def shape(self) -> tuple[int, int]:
        return self.probabilities.shape[-3], self.probabilities.shape[-2]

    @property
    def width(self) -> int:
        return self.probabilities.shape[-1]

    @property
    def _rows(self) -> Float[Array, "S*A S"]:
        return self.probabilities.reshape(-1, self.width)

    def expect(self, values: PerState) -> PerAction:
        return matmul(self._rows, values).reshape(self.shape)

    def push(self, mass: PerAction) -> PerState:
        return matmul(mass.ravel(), self._rows)

    def expect_change(self, term: Callable[[Array], Array], values: PerState) -> PerAction:
        if self.shape[1] == 1 or self.width > _WORTH_THREADS:
            return super().expect_change(term, values)
        return matmul(self.probabilities, term(values[None] - values[:, None])[..., None])[..., 0]

    def staying(self) -> PerAction:
        states = jnp.arange(self.width, dtype=jnp.int32)
        return self.probabilities.at[states, :, states].get(mode="promise_in_bounds")

    def fold(
        self, term: Term, there: Shaped[Array, "S"], here: Shaped[Array, "S #A"], how: Reduction
    ) -> Shaped[Array, "S A"]:
        return getattr(term(self.probabilities, there[None, None], here[..., None]), how)(axis=-1)

    def spread(self, term: Term, here: PerAction, onto: PerState) -> PerState:
        return onto + term(self.probabilities, here[..., None]).sum(axis=(0, 1))

    def select(self, actions: Actions) -> "Dense":
        return Dense(
            jnp.take_along_axis(self.probabilities, actions[:, None, None], 1, mode="clip")
        )

    def merge(self, weights: PerAction) -> "Dense":
        return Dense(optimization_barrier(self._mixed(weights)))

    def mix(self, weights: PerAction) -> Matrix:
        return self._mixed(weights)[:, 0]

    def _mixed(self, weights: PerAction) -> Float[Array, "S 1 S"]:
        num_actions, weights = self.shape[1], weights[:, None]
        product = matmul(weights, self.probabilities)
        if num_actions > SHORT_AXIS:
            return product
        terms = [weights[..., a, None] * self.probabilities[:, a, None] for a in range(num_actions)]
        # The sum is the quicker to compute, but its transpose would copy each slice.
        return with_derivative(combine(terms, "sum"), product)

    def collapsed(self, policy: Policy) -> tuple[Kernel, Actions]:
        kernel = self.weighted(policy).kernel if is_integer(policy) else self.merge(policy)
        return kernel, jnp.zeros(self.shape[0], jnp.int32)

    def audit(self) -> tuple[PerAction, ActionMask]:
        sound: Any = (
            np.ones(self.shape, bool) if self._is_clean else self.probabilities.min(-1) >= 0
        )
        return self.probabilities.sum(axis=-1), sound

    @cached_property
    def _is_clean(self) -> bool:
        return is_clean(self.probabilities)

    def describe(self) -> str:
        return "dense"

    def cleaned(self) -> Dense:
        if self._is_clean:
            return self
        return Dense(clean_probabilities(self.probabilities, self.width))

    def row_lengths(self) -> Int[Array, "S A"]:
        return (self.probabilities != 0).sum(axis=-1)

    def row(self, state: int, action: int) -> tuple[np.ndarray, np.ndarray]:
        return np.arange(self.width), np.asarray(self.probabilities)[state, action]

    def settle(self, totals: PerAction, keep: ActionMask, columns: int | None = None) -> "Dense":
        xp, homes = namespace(self, keep), np.arange(self.shape[0]) % (columns or self.width)
        scaled = divide_rows(self.probabilities, xp.where(keep, totals, 1))
        if isinstance(scaled, np.ndarray):
            states, actions = np.nonzero(~keep)
            scaled[states, actions], scaled[states, actions, homes[states]] = 0, 1
            return Dense(scaled)  # type: ignore[arg-type]
        stay = xp.asarray(homes)[:, None, None] == xp.arange(self.width)[None, None]
        return Dense(xp.where(keep[..., None], scaled, stay.astype(scaled.dtype)))

    def mean_reward(self, payoffs: Float[Array, "S A S"]) -> PerAction:
        return mean_payoffs(self.probabilities, payoffs)

    def block(self, states: Int[Array, "N"]) -> "Dense":
        return Dense(take(self.probabilities, states))

    def draw(self, bits: Array, state: Array, action: Array, payoffs: Any) -> tuple[Array, Any]:
        drawn = draw_one(bits, self.probabilities[state, action])
        return drawn, None if payoffs is None else payoffs[state, action, drawn]

    def sampler(self, payoffs: Float[Array, "S A S"] | None) -> Sampler:
        draw = Categorical.of_rows(lax.stop_gradient(self._rows)).indexed()

        def sample(bits: Array, states: Array, actions: Array) -> tuple[Array, Array | None]:
            rows = states * self.shape[1] + actions
            drawn = draw(bits, rows)
            return drawn, None if payoffs is None else take(
                payoffs.ravel(), rows * self.width + drawn
            )

        return sample


def mean_payoffs(probabilities: Float[Array, "S A K"], payoffs: Float[Array, "S A K"]) -> PerAction:
    """Their expectation. It is −inf if they all are, whatever the probabilities hold."""
    means = sum_rows(weighted_payoffs(probabilities, payoffs))
    return namespace(means).where((payoffs == -np.inf).all(axis=-1), -np.inf, means)


def weighted_payoffs(
    probabilities: Float[Array, "*edges"], payoffs: Float[Array, "*edges"]
) -> Float[Array, "*edges"]:
    """Their product, ignoring NaN and infinities that belong to no real transition."""
    xp = namespace(probabilities, payoffs)
    probabilities, finite = (
        xp.where(xp.isfinite(probabilities), probabilities, 0),
        xp.isfinite(payoffs),
    )
    unusual = xp.where(probabilities > 0, payoffs, 0)
    return xp.where(finite, probabilities * xp.where(finite, payoffs, 0), unusual)
