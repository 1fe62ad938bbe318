"""Evaluation over a fixed number of steps, where the policy may depend on time.

These recursions are the definition, so their derivatives run through the steps.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmdp._src.bellman.problem import Problem, average
from jaxmdp._src.kernels import Chain
from jaxmdp._src.linear import Discount
from jaxmdp._src.model import Model
from jaxmdp._src.model.policy import probabilities_of
from jaxmdp._src.support.arrays import is_integer
from jaxmdp._src.support.derivatives import recomputed
from jaxmdp._src.support.float64 import with_float64_value
from jaxmdp._src.support.types import PerAction, PerState, Policy, Scalar, pytree, static

type Step = Callable[[Any, Chain, Policy], tuple[Any, Any]]


@pytree
class _Steps:
    """A problem with a horizon, as the argument of a float64 routine."""

    model: Model
    discount: Discount
    policy: Policy
    horizon: int = static()
    is_timed: bool = static()

    def scan(
        self, step: Step, start: Any, *, reverse: bool = False, skip: int = 0
    ) -> tuple[Any, Any]:
        """Fold `step(carry, chain, policy)` over the times from `skip` on."""
        kernel = self.model.kernel
        if not self.is_timed:
            policy = self._cleaned(self.policy)
            chain = kernel.under(policy)
            same_step = recomputed(lambda carry, _: step(carry, chain, policy))
            return lax.scan(same_step, start, length=self.horizon - skip)
        totals = kernel.row_sums()

        @recomputed
        def timed_step(carry: Any, policy: Policy) -> tuple[Any, Any]:
            policy = self._cleaned(policy)
            chain = kernel.weighted(policy)
            weights = chain.weights / lax.stop_gradient(average(policy, totals))[:, None]
            return step(carry, Chain(chain.kernel, weights), policy)

        return lax.scan(timed_step, start, self.policy[skip:], reverse=reverse)

    def _cleaned(self, policy: Policy) -> Policy:
        return policy if is_integer(policy) else probabilities_of(self.model, policy)

    def values_from(self, time: int) -> PerState:
        def back_up(values: PerState, chain: Chain, policy: Policy) -> tuple[PerState, None]:
            rewards = average(policy, self.model.parts.rewards)
            return rewards + self.discount.gamma * chain.expect(values), None

        return self.scan(back_up, jnp.zeros(self.model.num_states), reverse=True, skip=time)[0]


def _run(problem: Problem, routine: Callable[[_Steps], Any]) -> Array:
    assert problem.horizon is not None
    evaluator = problem.prepare()
    steps = _Steps(
        problem.model, evaluator.discount, evaluator.policy, problem.horizon, problem.is_timed
    )
    return evaluator.finish(with_float64_value(routine, steps))


def finite_values(problem: Problem) -> PerState:
    return _run(problem, _values)


def finite_action_values(problem: Problem) -> Float[Array, "2 S A"]:
    """Q and the advantage at the first decision."""
    return _run(problem, _action_values)


def finite_occupancy(problem: Problem, normalize: bool) -> PerAction:
    """Σ_t γ^t Pr(s_t = s, a_t = a), divided by Σ_t γ^t if `normalize`."""
    return _run(problem, _occupancy(normalize))


def distributions(problem: Problem) -> Float[Array, "T S"]:
    return _run(problem, _distributions)


def _values(steps: _Steps) -> PerState:
    return steps.values_from(0)


def _action_values(steps: _Steps) -> Float[Array, "2 S A"]:
    model = steps.model
    if steps.horizon == 0:
        return jnp.zeros((2, *model.kernel.shape))
    later = model.kernel.expect(steps.values_from(1)) / model.kernel.row_sums()
    table = model.parts.rewards + steps.discount.gamma * later
    first = probabilities_of(model, steps.policy[0] if steps.is_timed else steps.policy)
    values = average(first, table) / lax.stop_gradient(first.sum(axis=1))
    return jnp.stack([table, table - values[:, None]])


@cache
def _occupancy(normalize: bool) -> Callable[[_Steps], PerAction]:
    def routine(steps: _Steps) -> PerAction:
        model, gamma = steps.model, steps.discount.gamma

        def advance(
            carry: tuple[PerState, PerAction, Scalar], chain: Chain, policy: Policy
        ) -> tuple:
            mass, visits, total = carry
            visits += mass[:, None] * probabilities_of(model, policy)
            return (gamma * chain.push(mass), visits, 1 + gamma * total), None

        start = model.initial, jnp.zeros(model.kernel.shape), jnp.zeros(())
        (_, visits, total), _ = steps.scan(advance, start)
        if normalize:
            return visits / total
        return jnp.where((model.terminal & steps.discount.is_one)[:, None], 0, visits)

    return routine


def _distributions(steps: _Steps) -> Float[Array, "T S"]:
    return steps.scan(lambda mass, chain, _: (chain.push(mass), mass), steps.model.initial)[1]
