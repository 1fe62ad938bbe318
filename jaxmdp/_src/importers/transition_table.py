"""Models from tables with a row for each transition."""

from collections.abc import Hashable, Iterable, Mapping, Set
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxmdp._src.importers.columns import Columns, Numbering
from jaxmdp._src.model import MDP
from jaxmdp._src.model.alignment import is_pandas
from jaxmdp._src.model.labels import Labels
from jaxmdp._src.model.storage import TransitionRewards, pack_entries
from jaxmdp._src.support.checks import check_fits, require, sum_tolerance
from jaxmdp._src.support.types import Input

_LABELS_SHOWN = 6


def from_table(
    state: Input,
    action: Input,
    next_state: Input,
    probability: Input,
    reward: Input,
    *,
    initial: Any = None,
    terminal: Any = None,
    time_limit: int | None = None,
) -> MDP:
    """A sparse model from five columns, as lists, arrays or pandas Series.

    Labels are numbered in sorted order, so the integers 0 to n − 1 keep their numbers. Text in an
    ordered categorical keeps that order. A successor listed twice is summed, and a pair of state
    and action that is not listed is masked.

    Args:
        initial: a state's label, or a dict or Series from labels to probabilities. By default,
            uniform over the states that are not terminal.
        terminal: a state's label, several, or a dict from labels to booleans. Only these states
            may have no rows of their own.
        time_limit: kept for the caller to pass as `horizon`.

    >>> mdp = from_table(
    ...     state=["new", "new", "new"],
    ...     action=["use", "use", "sell"],
    ...     next_state=["new", "gone", "gone"],
    ...     probability=[0.75, 0.25, 1],
    ...     reward=[4, 0, 10],
    ...     terminal="gone",
    ... )
    >>> mdp.state_labels, mdp.action_labels, mdp.rewards.tolist()
    (('gone', 'new'), ('sell', 'use'), [[0.0, 0.0], [10.0, 3.0]])
    """
    columns = Columns.read(
        state=state, action=action, next_state=next_state, probability=probability, reward=reward
    )
    states, actions = columns.numbering("state", "next_state"), columns.numbering("action")
    probabilities, rewards = columns.numbers("probability"), columns.numbers("reward")
    require(probabilities >= 0, lambda i: f"{columns.row(i)} has a negative probability.")
    labels, shape = Labels(tuple(states), tuple(actions)), (len(states), len(actions))
    check_fits("The rewards", shape, 8, "Let states share the labels of their actions.")

    pairs = columns.indices("state", states) * len(actions) + columns.indices("action", actions)
    counts, totals = (
        np.bincount(pairs, weights, shape[0] * shape[1]).reshape(shape)
        for weights in (None, probabilities)
    )
    is_terminal = _read_terminal(terminal, states)
    _check_complete(counts, totals, is_terminal, labels)
    table, lay_out = pack_entries(
        pairs, columns.indices("next_state", states), probabilities, shape
    )
    return MDP(
        table,
        TransitionRewards(lay_out(rewards)),
        initial=_read_initial(initial, states),
        terminal=is_terminal,
        action_mask=(counts > 0) | is_terminal[:, None],
        state_labels=labels.states,
        action_labels=labels.actions,
        time_limit=time_limit,
    )


def _check_complete(
    counts: Int[np.ndarray, "S A"],
    totals: Float[np.ndarray, "S A"],
    is_terminal: Bool[np.ndarray, "S"],
    labels: Labels,
) -> None:
    require(
        counts.any(axis=1) | is_terminal,
        lambda s: (
            f"The table leads to {labels.state(s)}, but has no rows from it. "
            "If episodes end there, list it in terminal. If not, add its rows or mend its spelling."
        ),
    )

    def complain(s: int, a: int) -> str:
        mend = "Add the missing rows" if totals[s, a] < 1 else "Drop any row that is repeated"
        return (
            f"The probabilities of {labels.state(s)}, {labels.action(a)} sum to "
            f"{totals[s, a]:.10g}, not 1. {mend}, or if they are rounded, counts or percentages, "
            "divide them by their sum."
        )

    sums_to_one = abs(totals - 1) <= sum_tolerance(counts.max())
    require(sums_to_one | (counts == 0) | is_terminal[:, None], complain)


def _read_terminal(terminal: Any, states: Numbering) -> Bool[np.ndarray, "S"]:
    is_terminal = np.zeros(len(states), bool)
    if terminal is not None:
        listed = _terminal_labels(terminal, states)
        is_terminal[[_find(label, "terminal", states) for label in listed]] = True
    return is_terminal


def _terminal_labels(terminal: Any, states: Numbering) -> list:
    # With an integer index, booleans may as well belong to the table's rows as to its states.
    is_keyed = is_pandas(terminal) and terminal.index.dtype.kind not in "iu"
    if isinstance(terminal, Mapping) or (is_keyed and any(map(_is_flag, terminal))):
        for label, flag in terminal.items():
            _find(label, "terminal", states)
            if not _is_flag(flag):
                raise ValueError(
                    f"terminal maps {label!r} to {flag!r}. Map labels to True or False, or give a "
                    "list of labels."
                )
        return [label for label, flag in terminal.items() if flag]
    terminal = terminal.tolist() if hasattr(terminal, "tolist") else terminal
    # A tuple is one label if the table has it, and otherwise a list of them.
    if (
        isinstance(terminal, str)
        or not isinstance(terminal, Iterable)
        or _is_state(terminal, states)
    ):
        return [terminal]
    listed = list(terminal)
    is_binary = all(isinstance(cell, Real | np.bool_) and cell in (0, 1) for cell in listed)
    could_be_mask = is_binary and (len(listed) == len(states) or len(set(listed)) < len(listed))
    if could_be_mask and not isinstance(terminal, Set):
        raise ValueError(
            "terminal looks like a mask, but from_table takes labels. Give a set of the terminal "
            "states' labels, or a dict from labels to True or False."
        )
    return listed


def _is_flag(cell: Any) -> bool:
    return isinstance(cell, bool | np.bool_)


def _read_initial(initial: Any, states: Numbering) -> Input:
    if not hasattr(initial, "items"):
        return None if initial is None else _find(initial, "initial", states)
    start = np.zeros(len(states))
    for label, probability in initial.items():
        start[_find(label, "initial", states)] += probability
    return start


def _is_state(label: Any, states: Numbering) -> bool:
    # True equals 1, so without the last test a boolean mask would pass for the states 0 and 1.
    return (
        isinstance(label, Hashable)
        and label in states
        and _is_flag(label) == isinstance(next(iter(states)), bool)
    )


def _find(label: Any, name: str, states: Numbering) -> int:
    if not _is_state(label, states):
        shown = [*map(repr, islice(states, _LABELS_SHOWN)), "..."][: len(states)]
        forms = {"initial": "a dict from labels to probabilities", "terminal": "a list of labels"}
        raise ValueError(
            f"{name} names {label!r}, which is not one of the table's states: {', '.join(shown)}. "
            f"Give one label, or {forms[name]}."
        )
    return states[label]
