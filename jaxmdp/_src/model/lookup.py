"""Start and terminal states that are given by their labels, turned into indices.

A bare integer is always an index, even where the labels are integers. A dict's keys are labels.
"""

from collections.abc import Mapping, Set
from numbers import Integral
from typing import Any

import numpy as np

from jaxmdp._src.model.labels import Labels, is_flag
from jaxmdp._src.support.arrays import as_floats, is_traced
from jaxmdp._src.support.types import Input


def start_by_index(start: Any, name: str, num_states: int, labels: Labels) -> Input:
    """A label as its index, and a dict from labels to probabilities as an array."""
    if isinstance(start, Mapping):
        chances = as_floats([*start.values(), 0], name)
        places = np.full(num_states, len(start))
        places[[labels.find(label, name, num_states) for label in start]] = range(len(start))
        return chances[places]
    if not _is_label(start, labels):
        return start
    if isinstance(start, tuple) and len(start) == num_states and _sums_to_one(start):
        raise ValueError(
            f"{name} is {start}, which could be a label or a distribution. Give "
            f"{{{start}: 1}} for the first, or {list(start)} for the second."
        )
    return labels.find(start, name, num_states)


def terminal_by_index(terminal: Any, num_states: int, labels: Labels) -> Input:
    """A label, several, or a dict from labels to booleans, as a list of indices."""
    if isinstance(terminal, Mapping):
        for label, flag in terminal.items():
            labels.find(label, "terminal", num_states)
            if not is_flag(flag):
                raise ValueError(
                    f"terminal maps {label!r} to {flag!r}. Map labels to True or False, or give a "
                    "list of labels."
                )
        return [labels.find(key, "terminal", num_states) for key in terminal if terminal[key]]
    if _is_label(terminal, labels):
        if isinstance(terminal, tuple) and all(isinstance(part, Integral) for part in terminal):
            raise ValueError(
                f"terminal is {terminal}, which could be one label or several indices. Give "
                f"[{terminal}] for the first, or {list(terminal)} for the second."
            )
        terminal = [terminal]
    if hasattr(terminal, "dtype") and not is_traced(terminal):
        cells = np.asarray(terminal)
        if cells.dtype.kind in "OUTMm" and not any(map(is_flag, cells.flat)):
            terminal = list(cells.flat)
    if not isinstance(terminal, list | tuple | Set):
        return terminal
    return [
        labels.find(state, "terminal", num_states) if _is_label(state, labels) else state
        for state in terminal
    ]


def _is_label(value: Any, labels: Labels) -> bool:
    if isinstance(value, Integral | np.bool_):
        return False
    # 1.0 equals the label 1, but is more likely to be part of a mask.
    if isinstance(value, float) and labels.has_state(value):
        return isinstance((labels.states or ())[labels.indices[value]], float)
    return isinstance(value, str) or labels.has_state(value)


def _sums_to_one(label: tuple) -> bool:
    return all(isinstance(part, int | float) for part in label) and abs(sum(label) - 1) < 1e-3
