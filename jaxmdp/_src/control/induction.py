"""Backward induction over a finite horizon."""

from dataclasses import replace

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxmdp._src.bellman.bounds import SAFETY
from jaxmdp._src.bellman.dead_ends import NEVER, has_survivor, if_any, steps_to_ruin
from jaxmdp._src.bellman.operator import Bellman, average
from jaxmdp._src.bellman.problem import Problem
from jaxmdp._src.bellman.stopping import Stopping
from jaxmdp._src.control.optimum import Optimum, Status
from jaxmdp._src.support import staging
from jaxmdp._src.support.derivatives import recomputed
from jaxmdp._src.support.float64 import with_float64_value
from jaxmdp._src.support.reductions import max_norm
from jaxmdp._src.support.types import Count, PerState, Scalar


def backward_induction(problem: Problem, stopping: Stopping) -> Optimum:
    """Each table has time as its first axis."""
    bellman, dead_ends, ruin, safe = problem.bellman, problem.dead_ends, None, None
    assert problem.horizon is not None
    steps_left = jnp.arange(problem.horizon, 0, -1, dtype=jnp.int32)
    survives = jnp.bool_(True)
    if dead_ends is not None:
        never = jnp.where(bellman.legal, NEVER, 0).astype(jnp.int32)
        ruin = if_any(
            dead_ends, lambda: steps_to_ruin(bellman.kernel, bellman.legal, dead_ends), never
        )
        safe = ruin[None] > steps_left[:, None, None]
        survives = has_survivor((ruin <= problem.horizon).all(axis=1), bellman.terminal)
    *tables, bound = with_float64_value(
        _induct, bellman, stopping, ruin, problem.last_values, steps_left
    )
    bound = lax.stop_gradient(bound)
    converged = stopping.verdict(bound, jnp.bool_(True), jnp.int32(problem.horizon))[0]
    status = Status(
        None, jnp.int32(problem.horizon), bound, jnp.int32(-1), survives, jnp.bool_(True)
    )
    return Optimum(*tables, safe, converged, converged & survives, status)  # type: ignore[call-arg]


def _induct(
    whole: Bellman,
    stopping: Stopping,
    ruin: Int[Array, "S A"] | None,
    last: PerState,
    steps_left: Int[Array, "T"],
) -> tuple:
    whole, epsilon = whole.normalized(), stopping.epsilon

    @recomputed
    def step(carry: tuple[PerState, Scalar, Scalar], left: Count) -> tuple[tuple, tuple]:
        later, error, worst = carry
        bellman = whole if ruin is None else replace(whole, legal=whole.confined(ruin > left).legal)
        table = bellman.lookahead(later)
        actions = bellman.masked(table).argmax(axis=1).astype(jnp.int32)
        largest = average(actions, table)
        values = bellman.best(table) if bellman.is_soft else largest

        noise = lax.stop_gradient(bellman).rounding(lax.stop_gradient(later), epsilon)
        noise += 2 * bellman.arithmetic_error * jnp.abs(table)
        noise += 4 * (epsilon + bellman.arithmetic_error) * (values - largest)[:, None]
        shortfall = largest[:, None] - table
        optimal = bellman.legal & (shortfall <= noise + average(actions, noise)[:, None])
        reach = 0 if bellman.temperature is None else 40 * bellman.temperature
        matters = bellman.legal & (shortfall <= 2 * (noise + error) + reach)
        error = bellman.discount.gamma * error + jnp.where(matters, noise, 0).max()
        worst = jnp.maximum(worst, SAFETY * error + epsilon * max_norm(values))
        advantages = table - values[:, None] if bellman.is_soft else None
        tables = values, table, advantages, actions, optimal
        return (values, *lax.stop_gradient((error, worst))), tables

    start = last, epsilon * max_norm(lax.stop_gradient(last)), jnp.zeros(())
    (_, _, bound), tables = staging.scan(
        step, start, steps_left, length=len(steps_left), reverse=True, description="solve"
    )
    return *tables, bound
