"""The matrix I − γP of a policy, as callers state it and as the solvers apply it."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxmdp._src.kernels import Chain, Kernel
from jaxmdp._src.linear.discount import Discount
from jaxmdp._src.support.batch import any_in_batch
from jaxmdp._src.support.reductions import all_of, max_norm, sum_of
from jaxmdp._src.support.types import (
    ActionMask,
    Flag,
    Matrix,
    PerState,
    Policy,
    Scalar,
    StateMask,
    pytree,
    static,
)


@pytree
class System:
    """I − γP, with P the chain that `policy` induces on `kernel`."""

    kernel: Kernel
    policy: Policy
    discount: Discount
    recurrent: StateMask | None = None
    """At γ = 1 the matrix is singular, so the chain is stopped at these states: their right-hand
    side is ignored, and their solution is 0. Every state must be able to reach one."""
    legal: ActionMask | None = None
    """Where the policy has a derivative. Applied to the policy itself, it could batch it."""
    exits: ActionMask | None = None
    """Actions that would make the solution jump at γ = 1, if they had any probability."""

    @property
    def excluded(self) -> StateMask:
        """The states that the system leaves out: none, unless γ = 1."""
        if self.recurrent is None:
            return jnp.zeros(self.kernel.shape[0], bool)
        return self.recurrent & self.discount.is_one


@pytree
class Equation:
    """x = b + γPx or its transpose, for one member of a batch, in float64."""

    chain: Chain
    discount: Discount
    excluded: StateMask | None
    rhs: PerState
    slack: Scalar
    """If positive, a norm of the residual that the caller accepts, whatever error it may mean."""
    unit: Scalar | float
    """What the caller's 1 has been scaled to."""
    transpose: bool = static()
    dtype: np.dtype = static()
    """The float of the caller's result."""

    @classmethod
    def of(
        cls,
        system: System,
        rhs: PerState,
        dtype: Any = np.float64,
        *,
        chain: Chain | None = None,
        slack: Scalar | float = 0.0,
        transpose: bool = False,
    ) -> "Equation":
        """`chain` is that of the system, if it has been prepared already."""
        chain = chain or system.kernel.under(system.policy)
        excluded = None if system.recurrent is None else system.excluded
        if excluded is not None:
            # A NaN is kept: it may be the only sign, in a gradient, that there is no finite value.
            rhs = jnp.where(excluded & jnp.isfinite(rhs), 0, rhs)
        slack = jnp.asarray(slack, float)
        return cls(chain, system.discount, excluded, rhs, slack, 1.0, transpose, np.dtype(dtype))

    def magnified(self) -> "Equation":
        """XLA flushes tiny terms to 0, so a solution near the least float is found scaled up."""
        if self.dtype == np.float32:
            return self
        unit = jnp.where(max_norm(self.rhs) < 1e100, 2.0**100, 1)
        return replace(self, rhs=unit * self.rhs, slack=unit * self.slack, unit=unit)

    def restrict(self, x: PerState) -> PerState:
        return x if self.excluded is None else jnp.where(self.excluded, 0, x)

    def move(self, x: PerState) -> PerState:
        """Px, or its transpose."""
        return self.chain.push(x) if self.transpose else self.chain.expect(x)

    def step(self, x: PerState) -> PerState:
        """γPx, or its transpose."""
        return self.restrict(self.discount.gamma * self.move(x))

    def norm(self, x: PerState) -> Scalar:
        """The norm in which `move` never grows a vector: error ≤ residual / (1 − γ) holds in it."""
        return sum_of(jnp.abs(x)) if self.transpose else max_norm(x)

    def plain_residual(self, x: PerState) -> PerState:
        return self.rhs + self.step(x) - x

    def regrouped_residual(self, x: PerState) -> PerState:
        """The residual in a form in which the size of x does not cancel."""
        change = self.chain.net_inflow(x) if self.transpose else self.chain.drift(x)
        return self.restrict(self.rhs - self.discount.complement * x + self.discount.gamma * change)

    def residual(self, x: PerState) -> PerState:
        """The plain residual, unless γ is so near 1 that its terms cancel."""
        if not self.discount.near_one:
            return self.plain_residual(x)
        is_near_one = any_in_batch(self.discount.is_near_one)
        return lax.cond(is_near_one, self.regrouped_residual, self.plain_residual, x)

    def moves_and_leaks(self) -> tuple[Matrix, PerState]:
        return moves_and_leaks(self.chain.matrix(), self.discount, self.excluded)

    @property
    def has_bad_input(self) -> Flag:
        """Whether the answer is NaN without any work."""
        return ~(all_of(jnp.isfinite(self.rhs)) & self.discount.is_valid)


def moves_and_leaks(
    matrix: Float[Array, "S S *B"], discount: Discount, excluded: Bool[Array, "S *B"] | None
) -> tuple[Float[Array, "S S *B"], Float[Array, "S *B"]]:
    """γP between the states that are solved for, and what each of its rows lacks of 1."""
    moves = matrix * jnp.broadcast_to(discount.gamma, matrix.shape)
    leaks = jnp.broadcast_to(discount.complement, matrix.shape[1:])
    if excluded is None:
        return moves, leaks
    leaks = jnp.where(excluded, 1, leaks + jnp.where(excluded[None], moves, 0).sum(axis=1))
    return jnp.where(excluded[:, None] | excluded[None], 0, moves), leaks
