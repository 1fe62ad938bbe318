"""Models built to test algorithms."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxmdp._src.model import MDP, Sparse
from jaxmdp._src.sampling.simulation import read_key
from jaxmdp._src.support.arrays import is_traced
from jaxmdp._src.support.checks import check_count, check_fits
from jaxmdp._src.support.entry import entry_point


def garnet(
    num_states: int,
    num_actions: int,
    branching: int,
    *,
    seed: int | Array = 0,
    sparse: bool = False,
) -> MDP:
    """A random model that mixes fast: `branching` distinct successors for each state and action.

    Probabilities are uniform on the simplex, and rewards uniform on [0, 1).

    Args:
        num_states: S.
        num_actions: A.
        branching: the number of successors, at most S.
        seed: an integer, or a JAX random key, over which `jax.vmap` makes a stack of models.
            It gives the same model, sparse or dense.
        sparse: whether to store a table of successors, or else a full array.

    Returns:
        The model.

    Example:
        >>> garnet(10, 2, 3, sparse=True).transitions.next_states.shape
        (10, 2, 3)
    """
    shape = check_count(num_states, "num_states", 1), check_count(num_actions, "num_actions", 1)
    if check_count(branching, "branching", 1) > num_states:
        raise ValueError(f"branching is {branching}, but there are only {num_states} states.")
    check_fits(
        "The transitions", (*shape, branching if sparse else num_states), 8, "Pass sparse=True."
    )
    if is_traced(seed) and jnp.ndim(seed) == 0 and jnp.issubdtype(jnp.result_type(seed), np.number):
        raise TypeError("An integer seed cannot be traced. Pass jax.random.key(seed) instead.")
    if isinstance(seed, jax.Array) and not jnp.issubdtype(seed.dtype, np.signedinteger):
        return _garnet_of_key(read_key(seed), shape, branching, bool(sparse))
    random = np.random.default_rng(np.asarray(seed) if isinstance(seed, jax.Array) else seed)
    next_states = np.empty((*shape, branching), np.int32)
    # Floyd's sampling without replacement, for all rows at once.
    for k, largest in enumerate(range(num_states - branching, num_states)):
        drawn = random.integers(largest + 1, size=shape, dtype=np.int32)
        is_taken = (next_states[..., :k] == drawn[..., None]).any(axis=-1)
        next_states[..., k] = np.where(is_taken, largest, drawn)
    probabilities = random.dirichlet(np.ones(branching), size=shape)
    rewards = random.random(shape)
    if sparse:
        return MDP(Sparse(next_states, probabilities), rewards)
    transitions = np.zeros((*shape, num_states))
    np.put_along_axis(transitions, next_states, probabilities, axis=-1)
    return MDP(transitions, rewards)


@entry_point(static_argnums=(1, 2, 3))
def _garnet_of_key(key: Array, shape: tuple[int, int], branching: int, sparse: bool) -> MDP:
    keys, first = jax.random.split(key, 3), shape[0] - branching

    def add_successor(k: Any, chosen: Array) -> Array:
        drawn = jax.random.randint(
            jax.random.fold_in(keys[0], k), shape, 0, first + k + 1, np.int32
        )
        is_taken = (chosen == drawn[..., None]).any(axis=-1)
        return chosen.at[..., k].set(jnp.where(is_taken, jnp.int32(first + k), drawn))

    none_yet = jnp.full((*shape, branching), -1, np.int32)
    next_states = jax.lax.fori_loop(0, branching, add_successor, none_yet)
    # Drawing in float32 gives both floats the same model.
    uniform = partial(jax.random.uniform, dtype=np.float32)
    weights = -jnp.log(uniform(keys[1], next_states.shape, minval=1e-30).astype(float))
    transitions = Sparse(next_states, weights / weights.sum(axis=-1, keepdims=True))
    model = MDP(transitions, uniform(keys[2], shape))
    return model if sparse else model.to_dense()


def exploration_chain(num_states: int = 20, num_actions: int = 4) -> MDP:
    """A chain on which the policy gradient starts exponentially small.

    From state 0, action 0 steps forward and every other action steps back. Only action 0 in the
    last state pays, with 1, and it stays there.

    Args:
        num_states: the length of the chain, at least 2.
        num_actions: at least 2. Each one more makes a random walk less likely to reach the end.

    Returns:
        A sparse, deterministic model.

    Example:
        >>> exploration_chain(3, 2).rewards.tolist()
        [[0.0, 0.0], [0.0, 0.0], [1.0, 0.0]]
    """
    states = np.arange(check_count(num_states, "num_states", 2))
    next_states = np.tile(
        np.maximum(states - 1, 0)[:, None], check_count(num_actions, "num_actions", 2)
    )
    next_states[:, 0] = np.minimum(states + 1, num_states - 1)
    rewards = np.zeros(next_states.shape)
    rewards[-1, 0] = 1
    return MDP(Sparse(next_states[..., None], np.ones((*rewards.shape, 1))), rewards, initial=0)
