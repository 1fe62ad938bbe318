"""Reading transitions, and rewards for each transition, in every form that users hold them."""

import math
from collections.abc import Callable, Iterator, Mapping
from numbers import Integral
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.sparse
from jaxtyping import Float, Int

from jaxmdp._src.kernels import Dense, Factored, Overflow, Product, Storage, Table
from jaxmdp._src.model.alignment import aligned, check_one_order
from jaxmdp._src.model.labels import Labels
from jaxmdp._src.model.structure import Kronecker, PostDecision
from jaxmdp._src.support.arrays import (
    as_array,
    as_floats,
    is_integer,
    is_traced,
    namespace,
)
from jaxmdp._src.support.checks import check_count, check_shape, require
from jaxmdp._src.support.types import Input, pytree

_OVERFLOW_COST = 4
"""An entry in the overflow takes about this many times the work of one in the table."""


@pytree
class Sparse:
    """Transitions as K successors for each state, or for each state and action.

    A successor listed twice is summed, and a short row is padded with probability 0.

    Attributes:
        next_states: integers, (S, K) for an MRP and (S, A, K) for an MDP.
        probabilities: the chance of each, in the same shape.
        overflow: the rest of any rows longer than K, in the `transitions` of a model that was
            built from a list of entries. Leave it out when you build your own.

    Example:
        >>> import jaxmdp as jm
        >>> jm.MRP(jm.Sparse([[0, 1], [1, 1]], [[0.5, 0.5], [1.0, 0.0]]), [1, 0]).num_states
        2
    """

    next_states: Input
    probabilities: Input
    overflow: Overflow | None = None


class TransitionRewards(NamedTuple):
    """A reward for each transition, already laid out like its kernel."""

    payoffs: Any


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


def read_labelled(
    transitions: Input, action_axis: int | None, labels: Labels, changes: Mapping[str, Any]
) -> tuple[Storage, Labels]:
    """The kernel in the order of its labels, which are `labels` with any `changes` to them."""
    kernel = read_transitions(transitions, action_axis)
    labels = labels.edited(kernel.shape, changes)
    ordered = aligned_entries(transitions, "transitions", labels, action_axis)
    return kernel if ordered is transitions else read_transitions(ordered, action_axis), labels


def aligned_entries(
    data: Input, name: str, labels: Labels, action_axis: int | None, *other_layouts: str
) -> Input:
    """`aligned`, for an array or a `Sparse` with an entry for each transition."""
    rows = {None: "S", 0: "AS", 1: "SA"}[action_axis]
    if isinstance(data, PostDecision):
        after = data.after
        if isinstance(after, Sparse):
            after = aligned_entries(after, "after", labels, action_axis)
        after, then = (
            aligned(after, "after", labels, rows),
            aligned(data.then, "then", labels, ".S"),
        )
        is_same = after is data.after and then is data.then
        return data if is_same else PostDecision(after, then, data.absorbing)
    if not isinstance(data, Sparse):
        return aligned(data, name, labels, rows + "S", *other_layouts)
    given = data.next_states, data.probabilities
    successors, entries = (aligned(part, name, labels, rows + ".") for part in given)
    is_same = successors is given[0] and entries is given[1]
    return data if is_same else Sparse(successors, entries, data.overflow)


def read_transitions(transitions: Input, action_axis: int | None) -> Storage:
    """`action_axis` is None for an MRP. The probabilities are not checked yet."""
    if isinstance(transitions, Storage):
        if action_axis is None and transitions.shape[1] != 1:
            raise ValueError("These transitions have actions. Use jaxmdp.MDP.")
        return transitions
    if isinstance(transitions, Sparse):
        return _read_table(transitions, action_axis)
    if isinstance(transitions, PostDecision):
        return _read_post_decision(transitions, action_axis)
    if isinstance(transitions, Kronecker):
        return _read_kronecker(transitions, action_axis)
    if is_sparse_matrix(transitions):
        matrix = _stack_rows(transitions, "transitions", action_axis).tocoo()
        shape = matrix.shape[1], matrix.shape[0] // matrix.shape[1]
        return pack_entries(matrix.row, matrix.col, matrix.data, shape)[0]
    given = as_floats(transitions, "transitions")
    array = _states_first(given, "transitions", action_axis, "S")
    if array.shape[0] != array.shape[2]:
        layout, hint = _layout(action_axis, "S"), ""
        if action_axis is not None and array.shape[1] == array.shape[2]:
            hint = f" If actions are on axis {1 - action_axis}, pass action_axis={1 - action_axis}."
        raise ValueError(f"transitions must have shape {layout}, not {given.shape}.{hint}")
    return Dense(array)


def export_transitions(kernel: Storage, has_actions: bool) -> Any:
    """The inverse of `read_transitions`."""

    def shown(array: Any) -> Any:
        return array if has_actions else array[..., 0, :]

    if isinstance(kernel, Table):
        return Sparse(shown(kernel.next_states), shown(kernel.probabilities), kernel.overflow)
    if isinstance(kernel, Factored):
        pairs = zip(kernel.then.factors, kernel.then.columns, strict=True)
        then = Kronecker(*(n if f is None else export_transitions(f, False) for f, n in pairs))
        then.columns = kernel.then.columns
        if kernel.is_product and not is_traced(kernel.absorbing) and not kernel.absorbing.any():
            return then
        after: Any = shown(kernel.after)
        after = after[..., 0] if kernel.chances is None else Sparse(after, shown(kernel.chances))
        is_matrix = len(then.factors) == 1 and kernel.then.factors[0] is not None
        return PostDecision(after, then.factors[0] if is_matrix else then, kernel.absorbing)
    return shown(kernel.probabilities) if isinstance(kernel, Dense) else kernel


def read_payoffs(rewards: Input, kernel: Storage, action_axis: int | None) -> Any:
    """Lay out rewards r[s, a, s'] like `kernel`. A table also takes r[s, a, k], entry by entry."""
    num_states, num_actions = kernel.shape
    if isinstance(rewards, Sparse):
        entries = _read_table(rewards, action_axis)
        if not isinstance(kernel, Table) or bool(kernel.overflow) != bool(entries.overflow):
            raise TypeError("Rewards can be a Sparse only if the transitions were given as one.")
        check_shape(entries.probabilities, "Sparse rewards", kernel.probabilities.shape)
        if not is_traced(entries.next_states, kernel.next_states, kernel.probabilities):
            require(
                (entries.next_states == kernel.next_states) | (kernel.probabilities == 0),
                lambda s, a, _: f"Rewards and transitions list different successors of state {s}.",
            )
        return entries.probabilities, entries.overflow and entries.overflow.probabilities
    if is_sparse_matrix(rewards):
        by_row = _stack_rows(rewards, "rewards", action_axis)
        check_shape(by_row, "rewards", (num_states * num_actions, num_states))
        if isinstance(kernel, Dense):
            return by_row.toarray().reshape(kernel.probabilities.shape)
    else:
        array = _states_first(rewards, "rewards", action_axis, "S")
        shapes = (*kernel.shape, kernel.width), (*kernel.shape, num_states)
        check_shape(array, "rewards for each transition, with states first,", *shapes)
        if isinstance(kernel, Dense):
            return array
        if isinstance(kernel, Table) and kernel.overflow is None and array.shape == shapes[0]:
            if kernel.width == num_states and not _is_in_state_order(kernel):
                raise ValueError(
                    f"The last axis of rewards could be the {num_states} next states or the "
                    f"{kernel.width} listed successors. For the listed ones, pass "
                    "jaxmdp.Sparse(next_states, rewards). For next states, pad the transitions "
                    "with one more successor of probability 0."
                )
            return array, None
        check_shape(array, "rewards for each transition, with states first,", shapes[1])
        by_row = namespace(array, kernel).asarray(array).reshape(-1, num_states)
    if not isinstance(kernel, Table):
        raise ValueError(
            f"This model ({kernel.describe()}) takes rewards r[s] or r[s, a], and no array with "
            "one for each transition."
        )
    rows = np.repeat(np.arange(num_states * num_actions), kernel.width)
    columns = kernel.next_states.ravel().clip(0, num_states - 1)
    in_table = by_row[rows, columns].reshape(kernel.next_states.shape)
    extra = kernel.overflow
    return in_table, None if extra is None else by_row[extra.rows, extra.next_states]


def _is_in_state_order(table: Table) -> bool:
    if is_traced(table.next_states):
        return False
    in_order = table.next_states == np.arange(table.width)[None, None]
    is_unused = False if is_traced(table.probabilities) else table.probabilities == 0
    return bool((in_order | is_unused).all())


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
    if fits is None:
        return Table(successors, weights), lay_out
    extra_rows: Any = rows[order][~fits].astype(np.int32)
    return Table(
        successors, weights, Overflow(extra_rows, extra_successors, extra_weights)
    ), lay_out


def _cheapest_width(lengths: Int[np.ndarray, "R"]) -> int:
    """A column earns its place if enough rows use it, and so do a few that avoid any overflow."""
    if len(lengths) * lengths.max() <= max(2 * lengths.sum(), 4096):
        return max(1, int(lengths.max()))
    return max(1, int(np.quantile(lengths, 1 - 1 / _OVERFLOW_COST, method="lower")))


def _read_table(sparse: Sparse, action_axis: int | None) -> Table:
    next_states = as_array(sparse.next_states, "Sparse.next_states")
    probabilities = as_floats(sparse.probabilities, "Sparse.probabilities")
    if not is_integer(next_states):
        raise TypeError(f"Sparse.next_states must hold integers, not {next_states.dtype}.")
    check_shape(
        probabilities, "Sparse.probabilities", next_states.shape, hint="It must match next_states."
    )
    return Table(
        _states_first(next_states, "Sparse.next_states", action_axis, "K"),
        _states_first(probabilities, "Sparse.probabilities", action_axis, "K"),
        jax.tree.map(lambda leaf: as_array(leaf, "Sparse.overflow"), sparse.overflow),
    )


def _read_post_decision(given: PostDecision, action_axis: int | None) -> Factored:
    if isinstance(given.after, Sparse):
        if given.after.overflow is not None:
            raise ValueError("A lottery takes no overflow. Pad its rows with probability 0.")
        lottery = _read_table(given.after, action_axis)
        after, chances = lottery.next_states, lottery.probabilities
    else:
        after, chances = as_array(given.after, "PostDecision.after"), None
        if not is_integer(after):
            raise TypeError(
                f"PostDecision.after must hold integers, not {after.dtype}. For a lottery, pass "
                "jaxmdp.Sparse(post_decision_states, probabilities)."
            )
        if after.ndim != (1 if action_axis is None else 2) or not after.size:
            layout = {None: "(S,) in an MRP", 0: "(A, S)", 1: "(S, A) in an MDP"}[action_axis]
            raise ValueError(f"PostDecision.after must have shape {layout}, not {after.shape}.")
        after = _states_first(after[..., None], "PostDecision.after", action_axis, "K")
    then = _read_product(given.then, "PostDecision.then", num_states := len(after))
    if math.prod(then.columns) != num_states:
        raise ValueError(
            f"PostDecision.after has {num_states} states, so PostDecision.then must have shape "
            f"(U, {num_states}), not {math.prod(then.rows), math.prod(then.columns)}."
        )
    absorbing = np.zeros(num_states) if given.absorbing is None else given.absorbing
    check_shape(absorbing := as_floats(absorbing, "absorbing"), "absorbing", (num_states,))
    return Factored(after, chances, then, absorbing)


def _read_kronecker(given: Kronecker, action_axis: int | None) -> Factored:
    """Each row of the product is a post-decision state of its own."""
    then = _read_product(given, "Kronecker", None)
    num_rows, num_states = math.prod(then.rows), math.prod(then.columns)
    if num_rows % num_states or (action_axis is None and num_rows != num_states):
        layout = "(S, S) in an MRP" if action_axis is None else "(S·A, S) in an MDP"
        raise ValueError(f"A Kronecker must have shape {layout}, not {num_rows, num_states}.")
    rows: Any = np.arange(num_rows, dtype=np.int32)
    after = rows.reshape(-1, num_states).T if action_axis == 0 else rows.reshape(num_states, -1)
    absorbing: Any = np.zeros(num_states)
    return Factored(after[..., None], None, then, absorbing, action_axis != 0)


def _read_product(given: Input, name: str, columns: int | None) -> Product:
    then = Product(*zip(*_read_factors(given, name, columns), strict=True))
    for count in math.prod(then.rows), math.prod(then.columns):
        check_count(count, f"A side of {name}", maximum=np.iinfo(np.int32).max)
    return then


def _read_factors(given: Input, name: str, columns: int | None) -> Iterator[tuple[Any, int]]:
    """Each factor as a kernel, or None for an identity, with its number of columns."""
    if isinstance(given, Kronecker):
        for i, (factor, columns) in enumerate(zip(given.factors, given.columns, strict=True)):
            yield from _read_factors(factor, f"Kronecker factor {i}", columns)
    elif isinstance(given, Integral):
        yield None, check_count(given, name, 1)
    elif isinstance(given, Sparse):
        table = _read_table(given, None)
        yield table, columns or table.shape[0]
    else:
        check_one_order(Labels(), {name: given})
        is_sparse = scipy.sparse.issparse(given := from_jax_sparse(given, name))
        matrix = given.tocoo() if is_sparse else as_floats(given, name)
        if matrix.ndim != 2 or 0 in matrix.shape:
            raise ValueError(
                f"{name} must be a matrix, or a Python integer for an identity, but it has shape "
                f"{matrix.shape}."
            )
        if is_sparse:
            shape = matrix.shape[0], 1
            yield pack_entries(matrix.row, matrix.col, matrix.data, shape)[0], matrix.shape[1]
        else:
            yield Dense(matrix[:, None]), matrix.shape[1]


def _states_first(array: Any, name: str, action_axis: int | None, last: str) -> Any:
    if array.ndim != (2 if action_axis is None else 3) or array.size == 0:
        hints = {
            2: " Use jaxmdp.MRP for a model without actions.",
            3: " Use jaxmdp.MDP for actions.",
        }
        raise ValueError(
            f"{name} must have shape {_layout(action_axis, last)}, not {array.shape}."
            + (hints.get(array.ndim, "") if array.size else " No axis may be empty.")
        )
    return array[:, None] if action_axis is None else array.swapaxes(0, 1 - action_axis)


def _layout(action_axis: int | None, last: str) -> str:
    return {None: f"(S, {last})", 0: f"(A, S, {last})", 1: f"(S, A, {last})"}[action_axis]


def _stack_rows(data: Any, name: str, action_axis: int | None) -> scipy.sparse.csr_array:
    """One matrix with a row s·A + a for each state and action."""
    if scipy.sparse.issparse(data := from_jax_sparse(data, name)):
        if data.ndim != 2:
            if (
                data.ndim != 3
                or action_axis is None
                or data.shape[1 - action_axis] != data.shape[2]
            ):
                raise ValueError(
                    f"{name} must have shape {_layout(action_axis, 'S')}, not {data.shape}. "
                    "The action_axis of an MDP says where its actions are."
                )
            data = data.reshape(-1, data.shape[2])
        matrix, actions_first = scipy.sparse.csr_array(data, dtype=np.float64), action_axis == 0
    else:
        blocks = [from_jax_sparse(block, name) for block in data]
        blocks = [scipy.sparse.csr_array(block, dtype=np.float64) for block in blocks]
        for action, block in enumerate(blocks):
            check_shape(block, f"{name}[{action}]", (blocks[0].shape[1],) * 2)
        matrix, actions_first = scipy.sparse.vstack(blocks, format="csr"), True
    num_rows, num_states = matrix.shape
    if (
        not num_rows
        or not num_states
        or num_rows % num_states
        or (action_axis is None and num_rows != num_states)
    ):
        layout = "(S, S)" if action_axis is None else "(S·A, S)"
        raise ValueError(
            f"A sparse matrix of {name} must have shape {layout}, not {matrix.shape}. "
            "If it lists only some states and actions, use jaxmdp.MDP.from_pairs."
        )
    return (
        matrix[np.arange(num_rows).reshape(-1, num_states).T.ravel()] if actions_first else matrix
    )
