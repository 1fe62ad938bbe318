"""How far an estimate of a policy's values can be from the truth. It runs in float64."""

import jax.numpy as jnp
from jax import lax

from jaxmdp._src.bellman.stopping import Stopping
from jaxmdp._src.linear import System, solve
from jaxmdp._src.linear.bounds import SAFETY, accumulate, advantage_noise
from jaxmdp._src.linear.factors import Factors
from jaxmdp._src.linear.system import Equation
from jaxmdp._src.linear.tuning import CACHE_ENTRIES
from jaxmdp._src.support.arrays import max_norm
from jaxmdp._src.support.batch import any_in_batch
from jaxmdp._src.support.float64 import in_float64
from jaxmdp._src.support.types import Flag, PerState, Scalar


def longest_lifetime(system: System) -> Scalar:
    """The most that a residual of 1 in every state can add up to."""
    discount = system.discount
    if not discount.near_one:
        return 1 / discount.complement
    return lax.cond(
        any_in_batch(discount.is_one),
        lambda: jnp.maximum(solve(system, jnp.ones(system.kernel.shape[0])).max(), 1),
        lambda: 1 / discount.complement,
    )


def error_bound(
    system: System,
    equation: Equation,
    factors: Factors | None,
    reward_sizes: PerState,
    values: PerState,
    lifetime: Scalar,
    stopping: Stopping,
    settled: Flag,
) -> Scalar:
    """The error is the discounted total of the residual, give or take that of its rounding."""
    discount, size, epsilon = equation.discount, max_norm(values), stopping.epsilon
    chunk = max(1, CACHE_ENTRIES // system.kernel.size)
    residual, noise = in_float64(_residual, equation, reward_sizes, values, epsilon, chunk=chunk)
    rough = (jnp.abs(residual) + noise).max() * lifetime

    def tight() -> Scalar:
        (error, doubt), neglected = accumulate(
            system, residual, noise, rounding=epsilon * size, factors=factors
        )
        total = (jnp.abs(error) + doubt).max() + 2 * neglected
        return jnp.where(settled, jnp.fmin(rough, total), rough)

    bound = rough
    if stopping.may_need_tight_bound(discount):
        is_loose = settled & (SAFETY * rough + epsilon * size > stopping.target(size))
        bound = lax.cond(any_in_batch(is_loose), tight, lambda: rough)
    return SAFETY * bound + epsilon * size


def _residual(
    equation: Equation, reward_sizes: PerState, values: PerState, epsilon: Scalar
) -> tuple[PerState, PerState]:
    """The residual of `values`, and how far rounding can move it."""
    chain = equation.chain
    noise = advantage_noise(chain.kernel, reward_sizes[:, None], equation.discount, values, epsilon)
    return equation.regrouped_residual(values), chain.average(noise)
