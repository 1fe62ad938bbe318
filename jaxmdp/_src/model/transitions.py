"""Transitions in every form that users hold them, to a kernel and back."""

from collections.abc import Mapping
from typing import Any

from jaxmdp._src.kernels import Dense, Factored, Storage, Table
from jaxmdp._src.model.alignment import aligned
from jaxmdp._src.model.factors import read_kronecker, read_post_decision
from jaxmdp._src.model.labels import Labels
from jaxmdp._src.model.structure import Kronecker, PostDecision, Sparse
from jaxmdp._src.model.tables import (
    describe_axes,
    is_sparse_matrix,
    pack_entries,
    read_table,
    stack_rows,
    states_first,
)
from jaxmdp._src.support.arrays import (
    as_floats,
    is_traced,
)
from jaxmdp._src.support.types import Input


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
        after = aligned_entries(data.after, "after", labels, action_axis, rows)
        then = aligned(data.then, "then", labels, ".S")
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
        return read_table(transitions, action_axis)
    if isinstance(transitions, PostDecision):
        return read_post_decision(transitions, action_axis)
    if isinstance(transitions, Kronecker):
        return read_kronecker(transitions, action_axis)
    if is_sparse_matrix(transitions):
        matrix = stack_rows(transitions, "transitions", action_axis).tocoo()
        shape = matrix.shape[1], matrix.shape[0] // matrix.shape[1]
        return pack_entries(matrix.row, matrix.col, matrix.data, shape)[0]
    given = as_floats(transitions, "transitions")
    array = states_first(given, "transitions", action_axis, "S")
    if array.shape[0] != array.shape[2]:
        layout, hint = describe_axes(action_axis, "S"), ""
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
