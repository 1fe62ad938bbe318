"""Evaluation over a fixed number of steps, where the policy may depend on time.

These recursions are the definition, so their derivatives run through the steps. Each function
takes a prepared problem.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmdp._src.bellman.dead_ends import has_survivor, if_any, minus_infinity
from jaxmdp._src.bellman.operator import Bellman, average
from jaxmdp._src.bellman.problem import Problem
from jaxmdp._src.kernels import Chain
from jaxmdp._src.kernels.graph import can_enter
from jaxmdp._src.model.policy import probabilities_of
from jaxmdp._src.support import staging
from jaxmdp._src.support.arrays import default_float, is_integer
from jaxmdp._src.support.derivatives import recomputed, with_derivative
from jaxmdp._src.support.float64 import in_float64, with_float64_value
from jaxmdp._src.support.types import ActionMask, PerAction, PerState, Policy, Scalar, StateMask

type Step = Callable[[Any, Chain, Policy], tuple[Any, Any]]


def values_within(problem: Problem) -> tuple[PerState, StateMask | None]:
    """V at time 0, and the states where it is really −inf."""
    doomed = _ruin(problem)[0]
    return problem.finish(with_float64_value(_values, problem), _survives(problem, doomed)), doomed


def finite_values(problem: Problem) -> PerState:
    values, doomed = values_within(problem.prepare())
    return minus_infinity(doomed, values)


def first_decision(problem: Problem) -> tuple[Float[Array, "2 S A"], Any, Any]:
    """Q and the advantage at time 0, and the states and the actions that are really worth −inf."""
    doomed, risky = _ruin(problem)
    tables = with_float64_value(_action_values, problem)
    return problem.finish(tables, _survives(problem, doomed)), doomed, risky


def occupancy_within(problem: Problem, normalize: bool) -> PerAction:
    """Σ_t γ^t Pr(s_t = s, a_t = a), divided by Σ_t γ^t if `normalize`."""
    visits, total = with_float64_value(_visits, problem)
    if problem.is_softmax and default_float() == jnp.float32:
        # No logit changes the total mass. Saying so takes any large constant out of a gradient.
        mass = _visits(replace(problem, policy=lax.stop_gradient(problem.policy)))[0].sum()
        visits = with_derivative(visits, visits * (mass / jnp.maximum(visits.sum(), 1e-30)))
    has_ended = problem.model.terminal & problem.discount.is_one
    return problem.finish(visits / total if normalize else jnp.where(has_ended[:, None], 0, visits))


def distributions(problem: Problem) -> Float[Array, "T S"]:
    return problem.finish(with_float64_value(_distributions, problem))


def _scan(
    problem: Problem, step: Step, start: Any, *, reverse: bool = False, skip: int = 0
) -> tuple[Any, Any]:
    """Fold `step(carry, chain, policy)` over the times from `skip` on."""
    assert problem.horizon is not None
    kernel, length = problem.model.kernel, max(problem.horizon - skip, 0)
    scan = partial(staging.scan, length=length, description="horizon")

    def cleaned(policy: Policy) -> Policy:
        return policy if is_integer(policy) else probabilities_of(problem.model, policy)

    if not problem.is_timed:
        policy = cleaned(problem.policy)
        chain = kernel.under(policy)
        same_step = recomputed(lambda carry, _: step(carry, chain, policy))
        return scan(same_step, start)
    totals = kernel.row_sums()

    @recomputed
    def timed_step(carry: Any, policy: Policy) -> tuple[Any, Any]:
        policy = cleaned(policy)
        chain = kernel.weighted(policy)
        weights = chain.weights / lax.stop_gradient(average(policy, totals))[:, None]
        return step(carry, Chain(chain.kernel, weights), policy)

    return scan(timed_step, start, problem.policy[skip:], reverse=reverse)


def _values(problem: Problem, time: int = 0) -> PerState:
    bellman = problem.bellman

    def back_up(values: PerState, chain: Chain, policy: Policy) -> tuple[PerState, None]:
        return bellman.earned(bellman.rewards, policy) + bellman.discount.gamma * chain.expect(
            values
        ), None

    def back_up_from_baseline(carry: tuple, chain: Chain, policy: Policy) -> tuple[tuple, None]:
        """Values as a constant and a small rest, so that the policy meets only advantages."""
        later, rest = carry
        baseline = lax.stop_gradient(back_up(later, chain, policy)[0])
        precise = in_float64(_advantages_between, bellman, baseline, later)
        advantages = with_derivative(precise, bellman.lookahead(later))
        rest = bellman.earned(advantages, policy) + bellman.discount.gamma * chain.expect(rest)
        return (baseline, rest), None

    last = problem.last_values
    if not problem.is_softmax or default_float() == jnp.float64:
        return _scan(problem, back_up, last, reverse=True, skip=time)[0]
    start = lax.stop_gradient(last), last - lax.stop_gradient(last)
    return jnp.add(*_scan(problem, back_up_from_baseline, start, reverse=True, skip=time)[0])


def _advantages_between(bellman: Bellman, now: PerState, later: PerState) -> PerAction:
    return bellman.advantages(later) + (later - now)[:, None]


def _first_probabilities(problem: Problem) -> PerAction:
    return probabilities_of(
        problem.model, problem.policy[0] if problem.is_timed else problem.policy
    )


def _action_values(problem: Problem) -> Float[Array, "2 S A"]:
    bellman = problem.bellman
    if problem.horizon == 0:
        table = jnp.broadcast_to(problem.last_values[:, None], bellman.kernel.shape)
        return jnp.stack([table, 0 * table])
    table, first = (
        bellman.normalized().lookahead(_values(problem, 1)),
        _first_probabilities(problem),
    )
    values = bellman.earned(table, first / lax.stop_gradient(first.sum(axis=1, keepdims=True)))
    return jnp.stack([table, table - values[:, None]])


def _ruin(problem: Problem) -> tuple[StateMask, ActionMask] | tuple[None, None]:
    """The states and the first actions that may reach a dead end within the horizon."""
    if (dead_ends := problem.dead_ends) is None or problem.horizon == 0:
        return None, None
    fixed = lax.stop_gradient(replace(problem, valid=None))

    def search() -> tuple[StateMask, ActionMask]:
        def step(doomed: StateMask, chain: Chain, _: Policy) -> tuple[StateMask, None]:
            return dead_ends | (chain.expect(doomed.astype(float)) > 0), None

        later = _scan(fixed, step, jnp.zeros_like(dead_ends), reverse=True, skip=1)[0]
        risky = dead_ends[:, None] | can_enter(fixed.model.kernel, later)
        return (risky & (_first_probabilities(fixed) > 0)).any(axis=1), risky

    return if_any(dead_ends, search, (dead_ends, jnp.zeros(problem.model.kernel.shape, bool)))


def _survives(problem: Problem, doomed: StateMask | None) -> Any:
    return doomed is None or has_survivor(doomed, problem.model.terminal)


def _visits(problem: Problem) -> tuple[PerAction, Scalar]:
    model, gamma = problem.model, problem.discount.gamma

    def advance(carry: tuple[PerState, PerAction, Scalar], chain: Chain, policy: Policy) -> tuple:
        mass, visits, total = carry
        visits += mass[:, None] * probabilities_of(model, policy)
        return (gamma * chain.push(mass), visits, 1 + gamma * total), None

    start = model.initial, jnp.zeros(model.kernel.shape), jnp.zeros(())
    return _scan(problem, advance, start)[0][1:]


def _distributions(problem: Problem) -> Float[Array, "T S"]:
    return _scan(problem, lambda mass, chain, _: (chain.push(mass), mass), problem.model.initial)[1]
