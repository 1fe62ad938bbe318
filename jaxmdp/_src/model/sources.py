"""Transitions and rewards from a step function, or from a list of state-action pairs."""

from numbers import Number
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jaxtyping import Array, PyTree

from jaxmdp._src.kernels import Function, Step, Storage, Table
from jaxmdp._src.kernels.table import Payoffs
from jaxmdp._src.model.tables import pack_entries
from jaxmdp._src.support.arrays import (
    as_array,
    as_floats,
    cast_floats,
    default_float,
    is_integer,
    namespace,
)
from jaxmdp._src.support.checks import (
    check_count,
    check_fits,
    check_indices,
    check_not_negative,
    check_shape,
    require,
)
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.probabilities import keep_positive
from jaxmdp._src.support.snapshot import snapshot
from jaxmdp._src.support.trees import partition
from jaxmdp._src.support.types import Input

_MOST_TO_TABULATE = 2**25


def read_function(step: Step, sizes: tuple[int, int, int], params: PyTree) -> Function:
    names = "num_states", "num_actions", "num_outcomes"
    counts: Any = tuple(check_count(n, name, 1) for n, name in zip(sizes, names, strict=True))
    check_fits("The rewards", counts[:2], 8, "Use fewer states or actions.")
    step, params = _separate_static(step, params)
    params, index = jax.tree.map(_copy_param, params), np.int32(0)
    fixed = snapshot(step, params, index, index, index)
    return Function((fixed, params), None, None, _call, counts, default_float())


def _copy_param(leaf: Input) -> Array:
    leaf = leaf if isinstance(leaf, jax.Array) else keep_positive(np.asarray(leaf))
    return cast_floats(jnp.array(leaf), default_float())


def _call(step_and_params: tuple[Step, PyTree], *indices: Array) -> tuple:
    """The step goes among the parameters, because it may have closed over tracers."""
    step, params = step_and_params
    return step(params, *(index.astype(jnp.int32) for index in indices))


def _separate_static(step: Step, params: PyTree) -> tuple[Step, PyTree]:
    """Move the leaves that are not numbers, such as a network's activations, into the step."""
    if all(isinstance(x, Number) or hasattr(x, "__array__") for x in jax.tree.leaves(params)):
        return step, params
    arrays, combine = partition(params, lambda x: isinstance(x, float | np.ndarray | jax.Array))
    return lambda arrays, *indices: step(combine(arrays), *indices), jax.tree.leaves(arrays)


def should_tabulate(kernel: Function, wish: bool | None) -> bool:
    if wish:
        check_fits(
            "A table", kernel.sizes, 4 + 2 * default_float().itemsize, "Pass tabulate=False."
        )
    return kernel.size <= _MOST_TO_TABULATE if wish is None else wish


@entry_point
def tabulate(kernel: Function) -> tuple[Table, Payoffs]:
    table, rewards = kernel.tabulate(jnp.arange(kernel.shape[0], dtype=jnp.int32))
    return table, (rewards, None)


def read_pairs(
    states: Input, actions: Input, transitions: Input, rewards: Input
) -> tuple[Storage, Input, np.ndarray]:
    """The kernel, the (S, A) rewards, and which pairs were listed."""
    if not scipy.sparse.issparse(transitions):
        transitions = as_floats(transitions, "transitions")
    if transitions.ndim != 2 or not all(transitions.shape):
        raise ValueError(f"transitions must have shape (L, S), not {transitions.shape}.")
    matrix = scipy.sparse.csr_array(transitions).tocoo()
    num_pairs, num_states = matrix.shape
    states, actions = _indices(states, "states", num_pairs), _indices(actions, "actions", num_pairs)
    rewards = as_floats(rewards, "rewards")
    check_shape(rewards, "rewards", (num_pairs,), hint="Give one for each row of transitions.")
    check_indices(states, "states", num_states)
    shape = num_states, int(actions.max()) + 1
    check_fits("The rewards", shape, 8, "Number the actions from 0.")
    rows = states * shape[1] + actions
    require(
        np.bincount(rows)[rows] == 1,
        lambda i: (
            f"The pair of state {states[i]} and action {actions[i]} is listed more than once."
        ),
    )
    pair_of_row = np.full(shape, num_pairs)
    pair_of_row[states, actions] = np.arange(num_pairs)
    padded = namespace(rewards).append(rewards, -np.inf)
    table = pack_entries(rows[matrix.row], matrix.col, matrix.data, shape)[0]
    return table, padded[pair_of_row], pair_of_row < num_pairs


def _indices(data: Input, name: str, count: int) -> np.ndarray:
    indices = as_array(data, name)
    if not is_integer(indices):
        raise TypeError(f"{name} must hold integers, not {indices.dtype}.")
    check_shape(indices, name, (count,), hint="Give one for each row of transitions.")
    check_not_negative(indices, name)
    return np.asarray(indices, np.int64)
