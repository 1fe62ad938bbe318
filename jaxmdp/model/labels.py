"""What a model knows besides its numbers: names for states and actions, and a time limit."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class Labels:
    states: tuple[Hashable, ...] | None = None
    actions: tuple[Hashable, ...] | None = None
    time_limit: int | None = None

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        # Every jitted call hashes its model's labels, and there may be millions.
        return hash((self.states, self.actions, self.time_limit))

    def __reduce__(self) -> tuple:
        return Labels, (self.states, self.actions, self.time_limit)

    def state(self, state: int) -> str:
        return f"state {state if self.states is None else self.states[state]!r}"

    def action(self, action: int) -> str:
        return f"action {action if self.actions is None else self.actions[action]!r}"


def read_labels(labels: Iterable[Hashable] | None, count: int, name: str) -> tuple | None:
    if labels is None:
        return None
    plain = tuple(label.item() if isinstance(label, np.generic) else label for label in labels)
    if len(plain) != count or len(set(plain)) != count:
        raise ValueError(
            f"{name} must hold {count} distinct labels, not {len(plain)} of which "
            f"{len(set(plain))} are distinct."
        )
    return plain
