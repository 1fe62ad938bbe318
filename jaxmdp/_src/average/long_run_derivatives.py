"""The derivatives of the gain, the bias and the long-run distribution, and where there are none."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxmdp._src.average.classes import Classes
from jaxmdp._src.average.float64_call import call_in_float64
from jaxmdp._src.average.limit import LimitingMatrix
from jaxmdp._src.bellman.dead_ends import can_reach
from jaxmdp._src.bellman.operator import average
from jaxmdp._src.kernels import Chain, Kernel
from jaxmdp._src.kernels.graph import reachable
from jaxmdp._src.support.arrays import is_integer
from jaxmdp._src.support.derivatives import sparse_jvp
from jaxmdp._src.support.types import PerAction, PerState, Policy, StateMask

type Terms = list[PerState]
"""The gain, the bias and the distribution, or the distribution alone."""


class Inputs(NamedTuple):
    kernel: Kernel
    policy: Policy
    initial: PerState
    rewards: PerAction | None
    """None if only the distribution is wanted."""

    def terms(self, limit: LimitingMatrix) -> Terms:
        paid = None if self.rewards is None else average(self.policy, self.rewards)
        return [*([] if paid is None else limit.gain_and_bias(paid)), limit.push(self.initial)]


@jax.custom_jvp
def differentiable(terms: Terms, inputs: Inputs, classes: Classes, doomed: StateMask) -> Terms:
    """`terms`, which were found without derivatives, as a function of the `inputs`."""
    return terms


@partial(differentiable.defjvp, symbolic_zeros=True)
def _differentiable_jvp(primals: tuple, tangents: tuple) -> tuple[Terms, Terms]:
    _, inputs, classes, doomed = primals
    leaves, structure = jax.tree.flatten(inputs)

    def formula(leaves: list[Array]) -> Terms:
        inputs = jax.tree.unflatten(structure, leaves)
        *earnings, distribution = call_in_float64(_with_fixed_classes, inputs, classes)
        jumps = _jumps(inputs, classes, doomed)
        return [
            *(term + jumps(risks_count=True) for term in earnings),
            distribution + jnp.where(inputs.initial > 0, jumps(risks_count=False), 0).sum(),
        ]

    return differentiable(*primals), sparse_jvp(formula, leaves, jax.tree.leaves(tangents[1]))


def _with_fixed_classes(inputs: Inputs, classes: Classes) -> Terms:
    # A batch of sparse chains would keep dense factors of them all for the backward pass.
    kernel, policy = inputs.kernel, inputs.policy
    return inputs.terms(LimitingMatrix.of(kernel, policy, classes, may_factor=kernel.is_dense))


def _jumps(inputs: Inputs, classes: Classes, doomed: StateMask) -> Callable[..., PerState]:
    """Zeros, whose derivative is NaN in each state that can reach a transition that makes a jump.

    However unlikely such a transition becomes, the chain takes it in the end. It leads out of a
    recurrent class to where the chain may never come back. If `risks_count`, it may instead lead
    from a state with a finite gain to a `doomed` one.
    """
    kernel, policy = inputs.kernel, inputs.policy
    chain = lax.stop_gradient(kernel.weighted(policy))
    states = jnp.arange(len(doomed), dtype=jnp.int32)
    first, last = (classes.lowest_reachable(chain, sign * states) for sign in (1, -1))
    only_class = jnp.where(first == last, first, -1)

    def jumps(*, risks_count: bool) -> PerState:
        chances = jnp.where(classes.recurrent[:, None], kernel.crossing(only_class), 0)
        if risks_count:
            chances += jnp.where(doomed[:, None], 0, kernel.crossing(doomed))
        # Selects, since a product would spread the NaN to entries that make no jump.
        if is_integer(policy):
            rates = jnp.where(policy[:, None] == jnp.arange(kernel.shape[1]), chances, 0)
        else:
            rates = jnp.where(policy > 0, chances, 0) + jnp.where(chances > 0, policy, 0)
        return _spoil_upstream(chain, rates.sum(axis=1))

    return jumps


def _spoil_upstream(chain: Chain, rates: PerState) -> PerState:
    """The linear map with NaN in row s and column s' if s can reach s', where 0 × NaN is 0."""

    def spoil(search: Callable[[Chain, StateMask], StateMask], _: Any, x: PerState) -> PerState:
        return jnp.where(search(chain, x != 0), jnp.nan, jnp.zeros_like(x))

    # This is JAX's way to state a linear map together with its transpose.
    return lax.custom_linear_solve(
        jnp.positive, rates, partial(spoil, can_reach), partial(spoil, reachable)
    )
