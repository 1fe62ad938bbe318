"""A model's transitions and their rewards, written out entry by entry."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmdp._src.kernels import Dense, Function, Kernel, Table
from jaxmdp._src.model import sources
from jaxmdp._src.model.parts import Parts
from jaxmdp._src.model.underflow import keeping_lost_moves
from jaxmdp._src.support.arrays import is_float
from jaxmdp._src.support.checks import check_fits, poison
from jaxmdp._src.support.entry import entry_point


@entry_point
def reward_entries(parts: Parts) -> tuple[Any, Any] | None:
    """The kernel as a `Dense` or a `Table`, and a copy that has rewards for its probabilities."""
    kernel, payoffs = parts.kernel, parts.payoffs
    if payoffs is None and parts.own_rewards is None:
        return None
    if isinstance(kernel, Function):
        check_fits("The rewards", kernel.sizes, 4 + parts.rewards.itemsize, "Use a smaller model.")
        kernel, payoffs = sources.tabulate(kernel)
    elif not isinstance(kernel, Dense | Table):
        raise ValueError(
            f"A {kernel.describe()} model does not list its transitions. Call to_dense() first."
        )

    def paid(rows: Array, next_states: Array, given: Any) -> Array:
        states, actions = jnp.divmod(rows, kernel.shape[1])
        if parts.own_rewards is not None:
            given = parts.paid_on_arrival(states, actions, next_states)
        given = jnp.where(parts.dead_ends[states] > 0, -jnp.inf, given)
        given = jnp.where(parts.playable()[states, actions], given, 0)
        return poison(given, jnp.isfinite(parts.rewards).all())

    rows = jnp.arange(parts.rewards.size).reshape(*kernel.shape, 1)
    if isinstance(kernel, Dense):
        return kernel, Dense(paid(rows, jnp.arange(kernel.width)[None, None], payoffs))
    in_table, in_overflow = payoffs or (None, None)
    if (extra := kernel.overflow) is not None:
        extra = replace(extra, probabilities=paid(extra.rows, extra.next_states, in_overflow))
    return kernel, Table(kernel.next_states, paid(rows, kernel.next_states, in_table), extra)


@entry_point
def densify(parts: Parts) -> tuple[Dense, Float[Array, "S A S"] | None]:
    """The kernel and the payoffs of the same model, held as arrays."""
    probabilities = keeping_lost_moves(dense_transitions, parts.kernel)
    if parts.payoffs is None:
        return Dense(probabilities), None

    def weigh(chance: Array, reward: Array) -> Array:
        if not is_float(chance):
            return chance
        return chance * jnp.where((chance == 0) & ~jnp.isfinite(reward), 0, reward)

    totals = dense_transitions(jax.tree.map(weigh, *reward_entries(parts)))
    return Dense(probabilities), totals / jnp.where(probabilities > 0, probabilities, 1)


@entry_point
def dense_transitions(kernel: Kernel) -> Float[Array, "S A S"]:
    num_states, num_actions = kernel.shape
    if isinstance(kernel, Table):
        rows, next_states, entries = kernel.entries()
        matrix = (
            jnp.zeros((num_states * num_actions, num_states)).at[rows, next_states].add(entries)
        )
        return matrix.reshape(num_states, num_actions, num_states)

    def matrix_of(action: Array) -> Float[Array, "S S"]:
        return kernel.weighted(jnp.full(num_states, action)).matrix()

    return jax.lax.map(matrix_of, jnp.arange(num_actions, dtype=jnp.int32)).swapaxes(0, 1)
