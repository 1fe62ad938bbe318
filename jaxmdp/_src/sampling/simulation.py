"""Stepping many episodes at once. It runs in float64, so both floats draw the same episodes."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier
from jaxtyping import Array, Float, Int, UInt32

from jaxmdp._src.bellman.problem import Problem
from jaxmdp._src.kernels.categorical import Categorical
from jaxmdp._src.kernels.kernel import Sampler
from jaxmdp._src.support.arrays import is_integer, take
from jaxmdp._src.support.types import PerState


class Transition(NamedTuple):
    actions: Int[Array, "N"]
    rewards: Float[Array, "N"]
    next_states: Int[Array, "N"]


def read_key(key: Array) -> Array:
    """A typed key, from either kind that JAX has."""
    if isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        if key.shape == ():
            return key
    elif getattr(key, "shape", None) == (2,) and key.dtype == jnp.uint32:
        return jax.random.wrap_key_data(key)
    raise TypeError(
        "key must be a single JAX random key, such as jax.random.key(0). For many, use jax.vmap."
    )


def key_seed(key: Array) -> UInt32[Array, "2"]:
    """Plain integers that can cross into a float64 routine, where `seeded` makes a key of them."""
    return jax.random.bits(key, (2,), jnp.uint32)


def seeded(seed: UInt32[Array, "2"]) -> Array:
    return jax.random.wrap_key_data(seed, impl="threefry2x32")


def draw_states(key: Array, distribution: PerState, count: int) -> Int[Array, "N"]:
    bits = jax.random.bits(key, (count,), jnp.uint32)
    return Categorical.of_rows(distribution[None]).draw(bits, jnp.zeros(count, jnp.int32))


def random_bits(key: Array, count: int) -> UInt32[Array, "N"]:
    """Threefry makes 64 bits at a time, and both halves are used."""
    words = jax.random.bits(key, (-(-count // 2),), jnp.uint64)
    return optimization_barrier(jnp.concatenate([words, words >> 32]).astype(jnp.uint32))[:count]


def stepper(problem: Problem) -> Callable[[Array, Array, Array], Transition]:
    """(key, time, states) -> one step of each episode."""
    move = mover(problem)

    def step(key: Array, time: Array, states: Int[Array, "N"]) -> Transition:
        bits = (random_bits(jax.random.fold_in(key, 2 * time + i), len(states)) for i in (1, 0))
        return move(*bits, time, states)

    return step


def mover(problem: Problem, draws: float = math.inf) -> Callable[..., Transition]:
    """(bits for the actions, bits for the successors, time, states) -> one step of each episode.

    Tables for sampling are built only if there will be more `draws` than they have rows.
    """
    model, policy = problem.model, problem.policy
    parts, (num_states, num_actions) = model.parts, model.kernel.shape
    sample: Sampler = jax.vmap(partial(model.kernel.draw, payoffs=parts.payoffs))
    if draws > num_states * num_actions:
        sample = model.kernel.sampler(parts.payoffs)
    expected = parts.given_rewards()
    # Dead ends pay −inf and terminal states 0, whatever is drawn. A 1 marks the other states.
    resting = jnp.where(model.dead_ends, -jnp.inf, jnp.where(model.terminal, 0.0, 1.0))
    is_drawn = not is_integer(policy)
    choices = Categorical.of_rows(policy.reshape(-1, num_actions)) if is_drawn else None

    def move(choice_bits: Array, bits: Array, time: Array, states: Int[Array, "N"]) -> Transition:
        rows = states + time * num_states if problem.is_timed else states
        if choices is not None:
            actions = choices.draw(choice_bits, rows)
        else:
            actions = take(policy.ravel(), rows) if num_actions > 1 else jnp.zeros_like(states)
        next_states, rewards = sample(bits, states, actions)
        if parts.own_rewards is not None:
            rewards = parts.paid_on_arrival(states, actions, next_states)
        if rewards is None:
            rewards = take(expected.ravel(), states * num_actions + actions)
        else:
            rewards = jnp.where((fixed := take(resting, states)) <= 0, fixed, rewards)
        return Transition(actions, rewards, next_states)

    return move


def for_sampling(problem: Problem) -> Problem:
    """A prepared problem whose policy takes legal actions in terminal states too."""
    if not is_integer(problem.policy):
        return replace(problem, policy=problem.probabilities)
    first_legal = problem.model.action_mask.argmax(axis=1).astype(jnp.int32)
    return replace(problem, policy=jnp.where(problem.model.terminal, first_legal, problem.policy))
