"""What a model knows besides its numbers: names for states and actions, and a time limit."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxmdp._src.support.checks import check_count

_NAMES = "state_labels", "action_labels"


@dataclass(frozen=True)
class Labels:
    states: tuple[Hashable, ...] | None = None
    actions: tuple[Hashable, ...] | None = None
    time_limit: int | None = None
    has_two_layouts: bool = False
    """Whether arrays came actions first, with S = A, so that no shape shows which way round."""

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        # Every jitted call hashes its model's labels, and there may be millions.
        return hash((self.states, self.actions, self.time_limit))

    def __reduce__(self) -> tuple:
        return Labels, (self.states, self.actions, self.time_limit, self.has_two_layouts)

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
        return replace(self, states=states, actions=actions, time_limit=limit)

    def state(self, state: int) -> str:
        return f"state {state if self.states is None else self.states[state]!r}"

    def action(self, action: int) -> str:
        return f"action {action if self.actions is None else self.actions[action]!r}"


def _read(labels: Iterable[Hashable] | None, count: int, name: str) -> tuple | None:
    if labels is None:
        return None
    plain = tuple(label.item() if isinstance(label, np.generic) else label for label in labels)
    if len(plain) != count or len(set(plain)) != count:
        raise ValueError(
            f"{name} must hold {count} distinct labels, not {len(plain)} of which "
            f"{len(set(plain))} are distinct."
        )
    return plain
