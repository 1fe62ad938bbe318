"""Reading rewards r(s, a, s') that are given for each transition."""

from typing import Any, NamedTuple

import numpy as np

from jaxmdp._src.kernels import Dense, Table
from jaxmdp._src.kernels.storage import Storage
from jaxmdp._src.model.structure import Sparse
from jaxmdp._src.model.tables import is_sparse_matrix, read_table, stack_rows, states_first
from jaxmdp._src.support.arrays import as_array, is_traced, namespace
from jaxmdp._src.support.checks import check_shape, require
from jaxmdp._src.support.types import Input


class TransitionRewards(NamedTuple):
    """A reward for each transition, already laid out like its kernel."""

    payoffs: Any


def is_per_transition(rewards: Input, action_axis: int | None) -> bool:
    if isinstance(rewards, Sparse) or is_sparse_matrix(rewards):
        return True
    return as_array(rewards, "rewards").ndim > (1 if action_axis is None else 2)


def read_payoffs(rewards: Input, kernel: Storage, action_axis: int | None) -> Any:
    """Lay out rewards r[s, a, s'] like `kernel`. A table also takes r[s, a, k], entry by entry."""
    num_states, num_actions = kernel.shape
    if isinstance(rewards, Sparse):
        entries = read_table(rewards, action_axis)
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
        by_row = stack_rows(rewards, "rewards", action_axis)
        check_shape(by_row, "rewards", (num_states * num_actions, num_states))
        if isinstance(kernel, Dense):
            return by_row.toarray().reshape(kernel.probabilities.shape)
    else:
        array = states_first(rewards, "rewards", action_axis, "S")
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
