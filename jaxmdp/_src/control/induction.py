"""Backward induction over a finite horizon."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxmdp._src.bellman.problem import average
from jaxmdp._src.control.search import Control
from jaxmdp._src.control.solution import Solution, policy_tables
from jaxmdp._src.linear.bounds import SAFETY, advantage_noise
from jaxmdp._src.support.arrays import max_norm
from jaxmdp._src.support.derivatives import recomputed
from jaxmdp._src.support.float64 import with_float64_value
from jaxmdp._src.support.types import PerState, Scalar, pytree, static


@pytree
class _Horizon:
    steps: int = static()


def backward_induction(control: Control, horizon: int) -> Solution:
    chooser = control.chooser
    values, advantages, actions, optimal, bound = with_float64_value(
        _induct, control, _Horizon(horizon)
    )
    policy, log_policy = jax.vmap(policy_tables, (None, 0, 0))(chooser, advantages, actions)
    action_values = jax.vmap(chooser.masked)(values[..., None] + advantages)
    bound, steps = lax.stop_gradient(bound), jnp.int32(horizon)
    converged = control.stopping.verdict(bound, jnp.bool_(True), steps)[0]
    return Solution(
        values, action_values, policy, actions, optimal, log_policy, bound, converged, steps
    )


def _induct(control: Control, horizon: _Horizon) -> tuple[Array, ...]:
    kernel, chooser, gamma = control.kernel, control.chooser, control.discount.gamma
    totals, epsilon = kernel.row_sums(), jnp.asarray(control.stopping.epsilon)
    arithmetic = (4 + np.log2(kernel.width).item()) * float(np.finfo(np.float64).eps)
    warmth = (
        0
        if chooser.temperature is None
        else chooser.temperature * np.log(2 * kernel.shape[1]).item()
    )

    @recomputed
    def step(carry: tuple[PerState, Scalar, Scalar], _: None) -> tuple[tuple, tuple]:
        later, error, worst = carry
        table = control.rewards + gamma * kernel.expect(later) / totals
        actions = chooser.masked(table).argmax(axis=1).astype(jnp.int32)
        largest = average(actions, table)
        values = largest if chooser.temperature is None else chooser.best(table)

        noise = advantage_noise(
            *lax.stop_gradient((kernel, control.rewards, control.discount, later)), epsilon
        )
        noise += arithmetic * max_norm(later) + (epsilon + arithmetic) * warmth
        shortfall = largest[:, None] - table
        optimal = chooser.legal & (shortfall <= noise + average(actions, noise)[:, None])
        matters = chooser.legal & (shortfall <= 2 * (noise + error) + 40 * warmth)
        error = gamma * error + jnp.where(matters, noise, 0).max()
        worst = jnp.maximum(worst, SAFETY * error + epsilon * max_norm(values))
        return (values, *lax.stop_gradient((error, worst))), (
            values,
            table - values[:, None],
            actions,
            optimal,
        )

    start = jnp.zeros(kernel.shape[0]), jnp.zeros(()), jnp.zeros(())
    (_, _, bound), tables = lax.scan(step, start, length=horizon.steps, reverse=True)
    return *tables, bound
