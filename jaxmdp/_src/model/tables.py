"""Arrays, sparse matrices and lists of entries, in the layout of a kernel: states first."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy.sparse
from jaxtyping import Float, Int

from jaxmdp._src.kernels import Overflow, Table
from jaxmdp._src.model.structure import Sparse
from jaxmdp._src.support.arrays import as_array, as_floats, is_integer, is_traced
from jaxmdp._src.support.checks import check_shape

_OVERFLOW_COST = 4
"""An entry in the overflow takes about this many times the work of one in the table."""


def states_first(array: Any, name: str, action_axis: int | None, last: str) -> Any:
    if array.ndim != (2 if action_axis is None else 3) or array.size == 0:
        hints = {
            2: " Use jaxmdp.MRP for a model without actions.",
            3: " Use jaxmdp.MDP for actions.",
        }
        raise ValueError(
            f"{name} must have shape {describe_axes(action_axis, last)}, not {array.shape}."
            + (hints.get(array.ndim, "") if array.size else " No axis may be empty.")
        )
    return array[:, None] if action_axis is None else array.swapaxes(0, 1 - action_axis)


def describe_axes(action_axis: int | None, last: str) -> str:
    return {None: f"(S, {last})", 0: f"(A, S, {last})", 1: f"(S, A, {last})"}[action_axis]


def read_table(sparse: Sparse, action_axis: int | None) -> Table:
    next_states = as_array(sparse.next_states, "Sparse.next_states")
    probabilities = as_floats(sparse.probabilities, "Sparse.probabilities")
    if not is_integer(next_states):
        raise TypeError(f"Sparse.next_states must hold integers, not {next_states.dtype}.")
    check_shape(
        probabilities, "Sparse.probabilities", next_states.shape, hint="It must match next_states."
    )
    return Table(
        states_first(next_states, "Sparse.next_states", action_axis, "K"),
        states_first(probabilities, "Sparse.probabilities", action_axis, "K"),
        jax.tree.map(lambda leaf: as_array(leaf, "Sparse.overflow"), sparse.overflow),
    )


def is_sparse_matrix(data: Any) -> bool:
    """Whether `data` is a SciPy or JAX sparse matrix, or a sequence with one for each action."""
    if isinstance(data, list | tuple) or (isinstance(data, np.ndarray) and data.dtype == object):
        return any(hasattr(part, "todense") for part in data)
    return hasattr(data, "todense")


def from_jax_sparse(matrix: Any, name: str) -> Any:
    """A BCOO or BCSR as a SciPy array. Anything else is returned as it is."""
    if not hasattr(matrix, "n_batch"):
        return matrix
    if is_traced(matrix):
        raise TypeError(
            f"{name} is a traced {type(matrix).__name__}, whose rows have no known length. Under "
            "jit, vmap or grad, pass jaxmdp.Sparse(next_states, probabilities)."
        )
    with jax.ensure_compile_time_eval():
        matrix = matrix.to_bcoo() if hasattr(matrix, "to_bcoo") else matrix
        matrix = matrix.update_layout(n_batch=0, n_dense=0)
    indices, entries = np.asarray(matrix.indices), np.asarray(matrix.data, np.float64)
    is_entry = (indices < matrix.shape).all(axis=1)  # JAX pads with indices out of range.
    return scipy.sparse.coo_array((entries[is_entry], tuple(indices[is_entry].T)), matrix.shape)


def stack_rows(data: Any, name: str, action_axis: int | None) -> scipy.sparse.csr_array:
    """One matrix with a row s·A + a for each state and action."""
    if scipy.sparse.issparse(data := from_jax_sparse(data, name)):
        if (
            data.ndim == 3
            and action_axis is not None
            and data.shape[1 - action_axis] == data.shape[2]
        ):
            data = data.reshape(-1, data.shape[2])
        if data.ndim != 2:
            raise ValueError(
                f"{name} must have shape {describe_axes(action_axis, 'S')}, not {data.shape}. "
                "The action_axis of an MDP says where its actions are."
            )
        matrix, actions_first = scipy.sparse.csr_array(data, dtype=np.float64), action_axis == 0
    else:
        blocks = [from_jax_sparse(block, name) for block in data]
        blocks = [scipy.sparse.csr_array(block, dtype=np.float64) for block in blocks]
        for action, block in enumerate(blocks):
            check_shape(block, f"{name}[{action}]", (blocks[0].shape[1],) * 2)
        matrix, actions_first = scipy.sparse.vstack(blocks, format="csr"), True
    num_rows, num_states = matrix.shape
    if 0 in matrix.shape or not has_row_for_each_pair(num_rows, num_states, action_axis):
        layout = "(S, S)" if action_axis is None else "(S·A, S)"
        raise ValueError(
            f"A sparse matrix of {name} must have shape {layout}, not {matrix.shape}. "
            "If it lists only some states and actions, use jaxmdp.MDP.from_pairs."
        )
    if not actions_first:
        return matrix
    return matrix[np.arange(num_rows).reshape(-1, num_states).T.ravel()]


def has_row_for_each_pair(num_rows: int, num_states: int, action_axis: int | None) -> bool:
    return num_rows == num_states if action_axis is None else num_rows % num_states == 0


def pack_entries(
    rows: Int[np.ndarray, "N"],
    next_states: Int[np.ndarray, "N"],
    probabilities: Float[np.ndarray, "N"],
    shape: tuple[int, int],
) -> tuple[Table, Callable[[np.ndarray], tuple]]:
    """A table of entries in rows s·A + a, and a function that lays out another column likewise."""
    order = slice(None) if (rows[1:] >= rows[:-1]).all() else np.argsort(rows, kind="stable")
    lengths = np.bincount(rows, minlength=shape[0] * shape[1])
    width = _cheapest_width(lengths)
    is_used, fits = np.arange(width) < lengths[:, None], None
    if lengths.max() > width:
        fits = np.arange(len(rows)) - np.repeat(np.cumsum(lengths) - lengths, lengths) < width

    def lay_out(column: np.ndarray) -> tuple[Any, Any]:
        column, table = column[order], np.zeros(is_used.shape, column.dtype)
        table[is_used] = column if fits is None else column[fits]
        return table.reshape(*shape, width), None if fits is None else column[~fits]

    successors, extra_successors = lay_out(next_states.astype(np.int32, copy=False))
    weights, extra_weights = lay_out(probabilities.astype(np.float64, copy=False))
    extra_rows: Any = None if fits is None else rows[order][~fits].astype(np.int32)
    overflow = None if fits is None else Overflow(extra_rows, extra_successors, extra_weights)
    return Table(successors, weights, overflow), lay_out


def _cheapest_width(lengths: Int[np.ndarray, "R"]) -> int:
    """The longest row if padding to that wastes little, or else the width with the least work."""
    if len(lengths) * lengths.max() <= max(2 * lengths.sum(), 4096):
        return max(1, int(lengths.max()))
    return max(1, int(np.quantile(lengths, 1 - 1 / _OVERFLOW_COST, method="lower")))
