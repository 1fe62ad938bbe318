"""What a model knows besides its numbers: names for states and actions, and a time limit."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any

import jax
import numpy as np

from jaxmdp._src.support.checks import check_choice, check_count

_LABELS_SHOWN = 6
_NAMES = "state_labels", "action_labels"


@dataclass(frozen=True)
class Labels:
    states: tuple[Hashable, ...] | None = None
    actions: tuple[Hashable, ...] | None = None
    time_limit: int | None = None
    has_two_layouts: bool = False
    """Whether arrays came actions first, with S = A, so that no shape shows which way round."""
    terminal_rewards: str | None = None
    """What becomes of a reward in a terminal state: "on_arrival", "ignore", or None to refuse."""

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        # Every jitted call hashes its model's labels, and there may be millions.
        return hash((self.states, self.actions, self.time_limit))

    def edited(self, shape: tuple[int, int], changes: Mapping[str, Any]) -> "Labels":
        """These labels for a model of `shape`, with any that a constructor's `changes` name."""
        states, actions = (
            kept
            if name not in changes and (kept is None or len(kept) == count)
            else _read(changes.get(name, kept), count, name)
            for name, kept, count in zip(_NAMES, (self.states, self.actions), shape, strict=True)
        )
        limit = changes.get("time_limit", self.time_limit)
        limit = None if limit is None else check_count(limit, "time_limit", 1)
        if (rule := changes.get("terminal_rewards", self.terminal_rewards)) is not None:
            check_choice(rule, "terminal_rewards", ("on_arrival", "ignore"))
        return replace(
            self, states=states, actions=actions, time_limit=limit, terminal_rewards=rule
        )

    @cached_property
    def indices(self) -> dict[Hashable, int]:
        return {label: index for index, label in enumerate(self.states or ())}

    def has_state(self, label: Any) -> bool:
        try:
            hash(label)
            index = self.indices.get(plain(label))
        except TypeError:
            return False
        # True equals 1, so without the last test a boolean mask would pass for the states 0 and 1.
        return index is not None and is_flag(label) == is_flag((self.states or ())[index])

    def find(self, label: Any, name: str, num_states: int) -> int:
        """The state that the argument `name` names. A model with no labels takes indices."""
        if self.has_state(label):
            return self.indices[plain(label)]
        if self.states is None and isinstance(label, Integral) and 0 <= int(label) < num_states:
            return int(label)
        form = "a list of labels" if name == "terminal" else "a dict from labels to probabilities"
        raise ValueError(
            f"{name} names {label!r}, which is not one of the states: "
            f"{listing(self.states or range(num_states))}. Give one label, or {form}."
        )

    def state(self, state: int) -> str:
        return f"state {state if self.states is None else self.states[state]!r}"

    def action(self, action: int) -> str:
        return f"action {action if self.actions is None else self.actions[action]!r}"


def plain(label: Any) -> Any:
    """A label as a Python value: a NumPy time stays a time, and a row of an array is a tuple."""
    if isinstance(label, np.datetime64 | np.timedelta64) and isinstance(label.item(), int):
        # Python has no type for nanoseconds, so `item` gives a bare count of them.
        coarse = label.astype(f"{label.dtype.kind}8[us]")
        return coarse.item() if coarse == label else label
    if isinstance(label, np.generic):
        return label.item()
    if isinstance(label, list) or getattr(label, "ndim", 0) > 0:
        return tuple(map(plain, label))
    return plain(np.asarray(label)[()]) if hasattr(label, "ndim") else label


def is_flag(value: Any) -> bool:
    return isinstance(value, bool | np.bool_)


def listing(labels: Sequence) -> str:
    """The first few, for an error."""
    return ", ".join([*map(repr, labels[:_LABELS_SHOWN]), "..."][: len(labels)])


def _read(labels: Iterable[Hashable] | None, count: int, name: str) -> tuple | None:
    if labels is None:
        return None
    if getattr(labels, "ndim", 1) > 1 or isinstance(labels, jax.Array):
        labels = np.asarray(labels)
    read = tuple(label if type(label) in (int, str, tuple) else plain(label) for label in labels)
    try:
        distinct = len(set(read))
    except TypeError as error:
        raise TypeError(f"{name} must hold numbers, text or tuples: {error}.") from error
    if not len(read) == distinct == count:
        raise ValueError(
            f"{name} must hold {count} distinct labels, not {len(read)} of which {distinct} are "
            "distinct."
        )
    return read
