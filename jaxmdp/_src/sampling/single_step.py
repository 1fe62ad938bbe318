"""One sampled transition, for a caller's own loop."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxmdp._src.bellman.problem import numerical_failure
from jaxmdp._src.model import Model
from jaxmdp._src.model.parts import Parts
from jaxmdp._src.model.process import check_model, in_default_float
from jaxmdp._src.sampling.simulation import read_key
from jaxmdp._src.support.arrays import as_array, is_integer, is_traced
from jaxmdp._src.support.checks import check_indices, has_failed, poison, require
from jaxmdp._src.support.derivatives import with_derivative
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.summary import result
from jaxmdp._src.support.types import Input


@result
class Outcome(NamedTuple):
    """What `step` returns.

    Attributes:
        next_state: the state reached.
        reward: what the step paid.
        terminated: whether `next_state` is terminal.

    Example:
        >>> import jax
        >>> import jaxmdp as jm
        >>> int(jm.step(jax.random.key(0), jm.MRP([[0, 1], [0, 1]], [5, 0]), 0).next_state)
        1
    """

    next_state: Int[Array, "..."]
    reward: Float[Array, "..."]
    terminated: Bool[Array, "..."]


def step(key: Array, model: Model, state: Input, action: Input = None) -> Outcome:
    """Draw s' from P(· | s, a). It reads one row of P, so it suits the body of a `jax.lax.scan`.

    It pays the reward of the transition taken where the model gave one. At a terminal state it
    stays, with reward 0, and in a dead end it pays −inf. Nothing starts an episode again.

    Args:
        key: a JAX random key.
        model: an MRP or an MDP.
        state: a state's index, or an array of them, each of which steps independently.
        action: likewise. An MRP takes none.

    Returns:
        An `Outcome`: the next state, the reward, and whether the episode ended.

    Raises:
        ValueError: the state or the action is out of range, or the action is masked. If they are
            traced, the next state is −1 and the reward NaN instead.
        TypeError: they are not integers.

    Example:
        >>> import jaxmdp as jm
        >>> chain = jm.MRP([[0, 1], [0, 1]], [5, 0], terminal=[1])
        >>> [part.item() for part in jm.step(jax.random.key(0), chain, 0)]
        [1, 5.0, True]
    """
    check_model(model)
    if model.has_actions == (action is None):
        raise TypeError("An MDP needs an action, and an MRP takes none.")
    states = _read_indices(state, "state", model.num_states)
    actions = _read_indices(0 if action is None else action, "action", model.num_actions)
    if states.ndim and actions.ndim and states.shape != actions.shape:
        raise ValueError(f"state has shape {states.shape}, but action has {actions.shape}.")
    outcome = _step(read_key(key), in_default_float(model).parts, states, actions)
    if has_failed(outcome.reward):
        states, actions = np.broadcast_arrays(states, actions)
        require(
            (model.action_mask | model.terminal[:, None])[states, actions],
            lambda *i: (
                f"The model masks {model.labels.action(int(actions[i]))} in "
                f"{model.labels.state(int(states[i]))}. Choose among model.action_mask."
            ),
        )
        raise numerical_failure(model)
    return outcome


def _read_indices(data: Input, name: str, count: int) -> Any:
    indices = as_array(data, name)
    if not is_integer(indices):
        raise TypeError(f"{name} must be an integer index, not {indices.dtype}.")
    if not is_traced(indices):
        check_indices(indices, name, count, name)
    return indices


@entry_point
def _step(key: Array, parts: Parts, states: Array, actions: Array) -> Outcome:
    # A loop's carry must keep its type.
    dtype = states.dtype if states.dtype == np.int64 else np.int32
    shape = jnp.broadcast_shapes(states.shape, actions.shape)
    one = jnp.vectorize(lambda *lane: tuple(_outcome(parts, *lane)))
    next_state, *others = one(jax.random.bits(key, shape, jnp.uint32), states, actions)
    return Outcome(next_state.astype(dtype), *others)


def _outcome(parts: Parts, bits: Array, given_state: Array, given_action: Array) -> Outcome:
    """Every array is indexed before anything is done to it, so that no step passes over one."""
    state, action = (
        jnp.clip(index.astype(jnp.int32), 0, count - 1)
        for index, count in zip((given_state, given_action), parts.kernel.shape, strict=True)
    )
    next_state, paid = parts.kernel.draw(bits, state, action, parts.payoffs)
    if parts.own_rewards is not None:
        paid = parts.paid_on_arrival(state, action, next_state)
    expected, has_ended = parts.rewards[state, action], parts.terminal[state] > 0
    reward = expected
    if paid is not None:
        reward = with_derivative(lax.stop_gradient(jnp.where(has_ended, 0, paid)), expected)
    reward = jnp.where(parts.dead_ends[state] > 0, -jnp.inf, reward)
    valid = (state == given_state) & (action == given_action) & ~jnp.isnan(expected)
    valid &= has_ended | (parts.legal[state, action] > 0)
    return poison(Outcome(next_state, reward, parts.terminal[next_state] > 0), valid)
