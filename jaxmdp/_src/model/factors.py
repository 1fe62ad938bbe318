"""Reading a `PostDecision` or a `Kronecker` into a `Factored` kernel."""

import math
from collections.abc import Iterator
from numbers import Integral
from typing import Any

import numpy as np
import scipy.sparse

from jaxmdp._src.kernels import Dense, Factored, Product
from jaxmdp._src.model.alignment import check_one_order
from jaxmdp._src.model.labels import Labels
from jaxmdp._src.model.structure import Kronecker, PostDecision, Sparse
from jaxmdp._src.model.tables import (
    from_jax_sparse,
    has_row_for_each_pair,
    pack_entries,
    read_table,
    states_first,
)
from jaxmdp._src.support.arrays import as_array, as_floats, is_integer
from jaxmdp._src.support.checks import check_count, check_shape
from jaxmdp._src.support.types import Input


def read_post_decision(given: PostDecision, action_axis: int | None) -> Factored:
    if isinstance(given.after, Sparse):
        if given.after.overflow is not None:
            raise ValueError("A lottery takes no overflow. Pad its rows with probability 0.")
        lottery = read_table(given.after, action_axis)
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
        after = states_first(after[..., None], "PostDecision.after", action_axis, "K")
    then = _read_product(given.then, "PostDecision.then", num_states := len(after))
    if math.prod(then.columns) != num_states:
        raise ValueError(
            f"PostDecision.after has {num_states} states, so PostDecision.then must have shape "
            f"(U, {num_states}), not {math.prod(then.rows), math.prod(then.columns)}."
        )
    absorbing = np.zeros(num_states) if given.absorbing is None else given.absorbing
    check_shape(absorbing := as_floats(absorbing, "absorbing"), "absorbing", (num_states,))
    return Factored(after, chances, then, absorbing)


def read_kronecker(given: Kronecker, action_axis: int | None) -> Factored:
    """Each row of the product is a post-decision state of its own."""
    then = _read_product(given, "Kronecker", None)
    num_rows, num_states = math.prod(then.rows), math.prod(then.columns)
    if not has_row_for_each_pair(num_rows, num_states, action_axis):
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
        table = read_table(given, None)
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
