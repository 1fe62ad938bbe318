"""Reading pandas Series and frames by their labels, without importing pandas."""

from collections.abc import Hashable, Mapping
from numbers import Integral
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxmdp._src.model.labels import Labels
from jaxmdp._src.support.arrays import as_array
from jaxmdp._src.support.types import Input

_LABELS_SHOWN = 6


def is_pandas(data: Any) -> bool:
    return hasattr(type(data), "iloc")


def aligned(data: Input, name: str, labels: Labels, *layouts: str) -> Input:
    """`data` with the pandas axes in it put in the model's order, or itself if it has none.

    A layout has a letter for each axis: S for states, A for actions, and a dot for any other. The
    one with as many axes as `data` applies. Wrong shapes are left for the caller to refuse.
    """
    if not _holds_pandas(data):
        return data
    ndim = as_array(data, name).ndim
    layout = next((layout for layout in layouts if len(layout) == ndim), None)
    return data if layout is None else _align(data, name, labels, layout)


def check_one_order(labels: Labels, given: Mapping[str, Input]) -> None:
    """Refuse pandas axes that order the same keys differently, if no labels say which is right."""
    seen: dict[frozenset, tuple[str, list]] = {}
    for name, data in given.items():
        for keys in _axes_in(data):
            members = frozenset(keys)
            first, order = seen.setdefault(members, (name, keys))
            if order != keys and members not in (
                set(labels.states or ()),
                set(labels.actions or ()),
            ):
                subject = f"The axes of {name}" if first == name else f"{first} and {name}"
                raise ValueError(
                    f"{subject} have the same labels in different orders: {_shown(order)} and "
                    f"{_shown(keys)}. Put them in one order with .reindex, or pass .to_numpy() "
                    "of each to read them by position."
                )


def _holds_pandas(data: Any) -> bool:
    if not isinstance(data, list | tuple):
        return is_pandas(data)
    return bool(data) and not isinstance(data[0], int | float) and any(map(_holds_pandas, data))


def _axes_in(data: Any) -> list[list]:
    if is_pandas(data):
        return [axis.tolist() for axis in data.axes]
    return [keys for part in data for keys in _axes_in(part)] if _holds_pandas(data) else []


def _align(data: Any, name: str, labels: Labels, layout: str) -> Any:
    if not is_pandas(data):
        if not _holds_pandas(data):
            return data
        return [_align(part, f"{name}[{i}]", labels, layout[1:]) for i, part in enumerate(data)]
    array = as_array(data, name)
    for axis, (letter, index) in enumerate(zip(layout, data.axes, strict=True)):
        if letter != ".":
            kind, known = ("state", labels.states) if letter == "S" else ("action", labels.actions)
            subject = f"The {'columns' if axis else 'index'} of {name}"
            order = _order(index.tolist(), known, subject, kind)
            array = array if order is None else array.take(order, axis)
    return array


def _order(
    keys: list, known: tuple[Hashable, ...] | None, subject: str, kind: str
) -> Int[np.ndarray, "N"] | None:
    """Where each of the model's labels is among `keys`, or None to read them as they lie."""
    numbers = list(range(len(keys)))
    wanted = numbers if known is None else list(known)
    if len(keys) != len(wanted):
        return None
    positions = {key: position for position, key in enumerate(keys)}
    found = [positions.get(label) for label in wanted]
    if found == numbers:
        return None
    is_numbered = all(isinstance(key, Integral) and not isinstance(key, bool) for key in keys)
    if None not in found:
        if known is not None and not is_numbered:
            return np.array(found)
        fault = "Integers in another order could be labels or old row numbers"
    elif known is None or keys == numbers:
        return None
    else:
        fault = f"The {kind} {wanted[found.index(None)]!r} is missing"
    how = f".reindex it by the {kind}_labels" if known else "sort it with .sort_index"
    raise ValueError(
        f"{subject}, {_shown(keys)}, must match the model's {kind}s, {_shown(wanted)}. {fault}. "
        f"To read it by label, {how}. To read it by position, pass .to_numpy()."
    )


def _shown(keys: list) -> str:
    return f"[{', '.join([*map(repr, keys[:_LABELS_SHOWN]), '...'][: len(keys)])}]"
