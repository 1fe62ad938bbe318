"""Models from tables with a row for each transition."""

from collections.abc import Callable, Iterable, Mapping, Set
from numbers import Real
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxmdp._src.importers.columns import (
    Numbering,
    describe_row,
    number_labels,
    read_columns,
    read_numbers,
)
from jaxmdp._src.model import MDP
from jaxmdp._src.model.labels import Labels, is_flag, plain
from jaxmdp._src.model.payoffs import TransitionRewards
from jaxmdp._src.model.states import read_terminal
from jaxmdp._src.model.tables import pack_entries
from jaxmdp._src.support.checks import check_fits, require
from jaxmdp._src.support.probabilities import rounding, row_tolerance
from jaxmdp._src.support.types import Input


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
        state: the label of each row's state.
        action: the label of its action.
        next_state: the label of the state that it leads to.
        probability: P(next_state | state, action).
        reward: what that transition pays.
        initial: a state's label, or a dict or Series from labels to probabilities. By default,
            uniform over the states that are not terminal.
        terminal: a state's label, several, or a dict from labels to booleans. Only these states
            may have no rows of their own.
        time_limit: kept for the caller to pass as `horizon`.

    Returns:
        The model, with its `state_labels` and `action_labels`.

    Raises:
        ValueError: naming the row or label, for an empty cell, probabilities that do not sum to 1,
            a state with no rows, or labels that differ only in spaces, type or case.

    Example:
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
    columns = read_columns(
        state=state, action=action, next_state=next_state, probability=probability, reward=reward
    )
    states, (sources, next_states) = number_labels(columns, "state", "next_state")
    actions, (choices,) = number_labels(columns, "action")
    probabilities, rewards = read_numbers(columns, "probability"), read_numbers(columns, "reward")
    labels, shape = Labels(tuple(states), tuple(actions)), (len(states), len(actions))
    check_fits("The rewards", shape, 8, "Let states share the labels of their actions.")

    pairs = sources * len(actions) + choices
    counts, totals = (
        np.bincount(pairs, weights, shape[0] * shape[1]).reshape(shape)
        for weights in (None, probabilities)
    )
    require(
        probabilities >= -rounding(int(counts.max())),
        lambda i: f"{describe_row(columns, i)} has a negative probability.",
    )
    is_terminal, _ = read_terminal(_by_label(terminal, labels), len(states), labels)
    _check_complete(counts, totals, is_terminal, labels)
    is_reached = np.bincount(next_states, minlength=shape[0]) > 0
    _check_case("state", states, lambda *twins: is_reached[list(twins)].all())
    _check_case("action", actions, lambda *twins: counts[:, list(twins)].all(axis=1).any())
    table, lay_out = pack_entries(pairs, next_states, probabilities, shape)
    return MDP(
        table,
        TransitionRewards(lay_out(rewards)),
        initial=_read_initial(initial, labels, len(states)),
        terminal=is_terminal,
        action_mask=(counts > 0) | is_terminal[:, None],
        state_labels=labels.states,
        action_labels=labels.actions,
        time_limit=time_limit,
    )


def _check_case(kind: str, numbering: Numbering, are_distinct: Callable[[int, int], Any]) -> None:
    """Refuse labels that differ only in case, unless the table shows that both are meant.

    It does if some state offers both actions, or if both states are reached, like Aa and aa.
    """
    seen: dict[str, str] = {}
    for text in (label for label in numbering if isinstance(label, str)):
        twin = seen.setdefault(text.casefold(), text)
        if twin != text and not are_distinct(numbering[twin], numbering[text]):
            raise ValueError(
                f"The {kind} labels {twin!r} and {text!r} differ only in case. Spell them alike, "
                "with .str.lower(), or rename one if they are meant to differ."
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

    sums_to_one = abs(totals - 1) <= row_tolerance(counts.max(), counts)
    require(sums_to_one | (counts == 0) | is_terminal[:, None], complain)


def _by_label(terminal: Any, labels: Labels) -> Mapping:
    """As a dict, because in a table even integers are labels."""
    if terminal is None:
        return {}
    # With an integer index, booleans may as well belong to the table's rows as to its states.
    is_keyed = hasattr(terminal, "iloc") and terminal.index.dtype.kind not in "iu"
    if isinstance(terminal, Mapping) or (is_keyed and any(map(is_flag, terminal))):
        return dict(terminal.items())
    # A tuple is one label if the table has it, and otherwise a list of them.
    if labels.has_state(terminal):
        return {plain(terminal): True}
    is_one = isinstance(terminal, str) or not isinstance(terminal, Iterable)
    listed = [terminal] if is_one else list(map(plain, terminal))
    is_binary = all(isinstance(cell, Real) and cell in (0, 1) for cell in listed)
    could_be_mask = is_binary and (
        len(listed) == len(labels.indices) or len(set(listed)) < len(listed)
    )
    if could_be_mask and not isinstance(terminal, Set):
        raise ValueError(
            "terminal looks like a mask, but from_table takes labels. Give a set of the terminal "
            "states' labels, or a dict from labels to True or False."
        )
    for label in listed:  # Before the dict makes one key of True and 1.
        labels.find(label, "terminal", len(labels.indices))
    return dict.fromkeys(listed, True)


def _read_initial(initial: Any, labels: Labels, num_states: int) -> Input:
    if not hasattr(initial, "items"):
        return None if initial is None else labels.find(initial, "initial", num_states)
    start = np.zeros(num_states)
    for label, probability in initial.items():
        start[labels.find(label, "initial", num_states)] += probability
    return start
