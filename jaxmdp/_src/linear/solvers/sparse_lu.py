"""SciPy's sparse LU, called from inside the compiled program, for meshes and ordered chains.

Which of this and BiCGSTAB is quicker depends on the numbers. So BiCGSTAB runs for as long as an LU
would take, then the host factors the matrix, and if that would fill in, BiCGSTAB goes on.
"""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmdp._src.kernels import Kernel
from jaxmdp._src.linear import superlu, tuning
from jaxmdp._src.linear.group import Attempt, Group
from jaxmdp._src.linear.preconditioner import Preconditioner
from jaxmdp._src.linear.refinement import Correction, refine
from jaxmdp._src.linear.solvers.bicgstab import UNLIMITED, correct, lu_products, products_before_lu
from jaxmdp._src.linear.system import Equation
from jaxmdp._src.support.platform import on_host
from jaxmdp._src.support.types import Count, Flag, PerState, Scalar, pytree


@pytree
class HostFactors:
    """Factors that stay on the host, which makes them again if it has dropped them."""

    ticket: Count
    lifetime: Scalar
    """A bound on the chain's expected steps, if a solve has had to count them, or infinity."""
    products: Count
    """How many products with the chain would take as long as the solve did."""

    @classmethod
    def blank(cls, num_states: int, *batch: int) -> "HostFactors":
        none = jnp.zeros(batch, jnp.int32)
        return cls(none + superlu.NO_TICKET, jnp.full(batch, jnp.inf, float), none)

    @property
    def is_set(self) -> Flag:
        return self.ticket != superlu.NO_TICKET

    def for_next(self, has_changed: Flag) -> "HostFactors":
        """For the next policy of a search, which goes straight to an LU if this one needed it."""
        ticket = jnp.where(
            has_changed & (self.ticket > 0), superlu.outdated(self.ticket), self.ticket
        )
        return replace(self, ticket=ticket, lifetime=jnp.where(has_changed, jnp.inf, self.lifetime))


def suits_host(kernel: Kernel) -> bool:
    return kernel.has_entries and kernel.shape[0] >= tuning.SPARSE_LU_FROM


def sparse_lu_or_bicgstab(group: Group, so_far: Attempt) -> Attempt:
    has_dense_fallback = group.num_states <= tuning.DENSE_WORKSPACE_STATES

    def solve(index: Count) -> Attempt:
        equation, known = group.equation(index), group.task(index).factors
        inverse = Preconditioner.of(equation, on_cpu=True)

        def corrector(residual: PerState, wanted: Scalar, memory: tuple) -> Correction:
            left, ticket = memory
            change, ticket = lax.cond(
                left > 0,
                lambda: (jnp.zeros_like(residual), ticket),
                lambda: solve_on_host(equation, residual, ticket),
            )
            is_declined = ticket == superlu.DECLINED
            budget = jnp.where(is_declined, 0 if has_dense_fallback else UNLIMITED, left)
            iterated, has_arrived, left = correct(
                inverse, residual, wanted, budget, ~is_declined & (equation.slack == 0)
            )
            memory = jnp.where(has_arrived, left, 0), ticket
            return Correction(change + iterated, is_declined & ~has_arrived, memory)

        known = known if isinstance(known, HostFactors) else HostFactors.blank(group.num_states)
        memory = jnp.where(known.is_set, 0, products_before_lu(inverse)), known.ticket
        start, may_cancel = so_far.solutions[index], group.options.may_cancel
        x, certified, (left, ticket), lifetime = refine(
            equation, corrector, memory, start, may_cancel=may_cancel, lifetime=known.lifetime
        )
        # The transpose counts the steps from all the states together, which is a poor bound.
        lifetime = known.lifetime if equation.transpose else lifetime
        products = lu_products(equation) - jnp.where(ticket == superlu.NO_TICKET, left, 0)
        return Attempt(x, certified, HostFactors(ticket, lifetime, products))

    return group.map(solve, 1)


def solve_on_host(equation: Equation, rhs: PerState, ticket: Count) -> tuple[PerState, Count]:
    """The solution and a ticket for the factors, or 0 and `DECLINED` if they would fill in."""
    discount, kept = equation.discount, equation.restrict(jnp.ones_like(rhs))
    entries = equation.chain.entries()
    assert entries is not None
    matrix = *entries, discount.gamma, discount.complement, kept
    return on_host(superlu.solve, (rhs, ticket), ticket, rhs, np.bool_(equation.transpose), *matrix)
