"""The matrix I − γP of a policy, as callers state it and as the solvers apply it."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxmdp._src.kernels import Chain, Kernel
from jaxmdp._src.kernels.graph import recurrent_states
from jaxmdp._src.linear.discount import Discount
from jaxmdp._src.support.arrays import max_norm
from jaxmdp._src.support.batch import any_in_batch
from jaxmdp._src.support.float64 import in_float64
from jaxmdp._src.support.types import (
    ActionMask,
    Flag,
    PerState,
    Policy,
    Scalar,
    StateMask,
    pytree,
    static,
)

ROUNDING = 1e-15
"""The float64 rounding of a residual, relative to the solution."""


@pytree
class System:
    """I − γP, with P the chain that `policy` induces on `kernel`.

    At γ = 1 that is singular, so it is restricted to the transient states: on `recurrent` ones the
    right-hand side is ignored and the solution is 0.
    """

    kernel: Kernel
    policy: Policy
    discount: Discount
    recurrent: StateMask | None
    legal: ActionMask | None
    """Where the policy has a derivative. Applied to the policy itself, it could batch it."""
    exits: ActionMask | None = None
    """Actions that would upset a recurrent state. At γ = 1 the solution jumps if they are taken."""

    @classmethod
    def of(
        cls, kernel: Kernel, policy: Policy, discount: Discount, legal: ActionMask | None = None
    ) -> "System":
        if not discount.near_one:
            return cls(kernel, policy, discount, None, legal)
        # Asking about the whole batch keeps the answer shared along a sweep of γ.
        recurrent = lax.cond(
            any_in_batch(discount.is_one),
            lambda: in_float64(_recurrent_states, kernel, policy),
            lambda: jnp.zeros(kernel.shape[0], bool),
        )
        return cls(kernel, policy, discount, recurrent, legal)

    @property
    def excluded(self) -> StateMask:
        """The states that the system leaves out: none, unless γ = 1."""
        if self.recurrent is None:
            return jnp.zeros(self.kernel.shape[0], bool)
        return self.recurrent & self.discount.is_one


def _recurrent_states(kernel: Kernel, policy: Policy) -> StateMask:
    return recurrent_states(kernel.under(policy))


@pytree
class Equation:
    """x = b + γPx or its transpose, for one member of a batch, in float64."""

    chain: Chain
    discount: Discount
    excluded: StateMask | None
    rhs: PerState
    slack: Scalar
    """A residual that the caller accepts, however large an error it may mean."""
    transpose: bool = static()
    tolerance: float = static()
    """The error allowed, relative to the solution."""

    @classmethod
    def of(
        cls,
        system: System,
        rhs: PerState,
        tolerance: float,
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
        return cls(
            chain, system.discount, excluded, rhs, jnp.asarray(slack, float), transpose, tolerance
        )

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
        return jnp.abs(x).sum() if self.transpose else max_norm(x)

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

    def goal(self, size: Scalar) -> Scalar:
        """The residual at which an iteration stops, for a solution whose norm is `size`."""
        relative = jnp.maximum(self.tolerance * self.discount.complement / 2, ROUNDING)
        return jnp.maximum(relative * size, self.slack)

    def certifies(self, residual: Scalar, size: Scalar) -> Flag:
        """Whether these norms of the residual and the solution prove it accurate enough."""
        allowed = (self.tolerance * self.discount.complement - ROUNDING) * size
        return (residual <= jnp.maximum(allowed, self.slack)) & jnp.isfinite(size)

    @property
    def is_hopeless(self) -> Flag:
        """Whether the input was poisoned, so that the answer is NaN without any work."""
        return ~(jnp.isfinite(self.rhs).all() & self.discount.is_valid)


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
