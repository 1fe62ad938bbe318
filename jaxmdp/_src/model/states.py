"""Reading start and terminal states, which may be given by index, by label or as arrays.

A bare integer is always an index, even where the labels are integers. A dict's keys are labels.
"""

from collections.abc import Mapping, Set
from numbers import Integral
from typing import Any

import numpy as np

from jaxmdp._src.model.alignment import aligned, has_axes
from jaxmdp._src.model.labels import Labels, is_flag
from jaxmdp._src.support.arrays import (
    as_array,
    as_floats,
    default_float,
    is_integer,
    is_traced,
    namespace,
)
from jaxmdp._src.support.checks import check_indices, check_shape, require
from jaxmdp._src.support.derivatives import constant
from jaxmdp._src.support.probabilities import clip_rounding, policy_tolerance
from jaxmdp._src.support.types import Input


def read_distribution(data: Input, name: str, num_states: int, labels: Labels) -> tuple[Any, Any]:
    """A state or a distribution as a distribution, and whether it is a valid one."""
    given = as_array(
        aligned(_start_by_index(data, name, num_states, labels), name, labels, "S"), name
    )
    if given.ndim == 0 and is_integer(given):
        start = (given == np.arange(num_states)).astype(default_float())
        return start, check_indices(given, name, num_states)
    check_shape(given, name, (num_states,), hint="Give a distribution or an integer state.")
    start = clip_rounding(as_floats(given, name), num_states)
    total = constant(start.sum())
    valid = require(
        start >= 0,
        lambda s: (
            f"{name} gives {labels.state(s)} the probability {start[s]}. "
            "It must not be negative or NaN."
        ),
        start,
    ) & require(
        abs(total - 1) <= policy_tolerance(num_states, given.dtype),
        lambda: f"{name} sums to {total:.10g}, not 1. Divide it by its sum.",
    )
    return start / total, valid


def uniform_start(is_terminal: Any) -> Any:
    """Uniform over the states that are not terminal, if there are any."""
    weights = (~is_terminal | is_terminal.all()).astype(
        default_float() if is_traced(is_terminal) else float
    )
    return weights / weights.sum()


def read_terminal(terminal: Input, num_states: int, labels: Labels) -> tuple[Any, Any]:
    """The terminal states as a mask, and whether they were valid."""
    if terminal is None:
        return np.zeros(num_states, bool), True
    terminal = _terminal_by_index(terminal, num_states, labels)
    given = as_array(terminal, "terminal")
    if given.dtype == bool:
        check_shape(given, "A terminal mask", (num_states,))
        return as_array(aligned(terminal, "terminal", labels, "S"), "terminal"), True
    if has_axes(terminal) and given.shape == (num_states,):
        raise TypeError(
            f"terminal is a Series of {given.dtype} with an entry for every state. If it is a "
            "mask, make it boolean with .astype(bool). If it lists states, pass .tolist()."
        )
    if given.ndim > 1 or (given.size and not is_integer(given)):
        raise TypeError(
            "terminal must be a boolean mask or a list of state indices, "
            f"not {given.dtype} of shape {given.shape}."
        )
    xp, indices = namespace(given), given.ravel().astype(int)
    in_range = check_indices(indices, "terminal", num_states)
    counts = xp.bincount(indices, **{"minlength" if xp is np else "length": num_states})
    distinct = require(
        counts <= 1,
        lambda s: f"terminal lists state {s} more than once. If it is a mask, make it boolean.",
    )
    return counts > 0, in_range & distinct


def _start_by_index(start: Any, name: str, num_states: int, labels: Labels) -> Input:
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


def _terminal_by_index(terminal: Any, num_states: int, labels: Labels) -> Input:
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
