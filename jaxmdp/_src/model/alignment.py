"""Reading pandas, xarray and polars objects by their labels, without importing those libraries."""

from collections.abc import Hashable, Mapping
from numbers import Integral
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxmdp._src.model.labels import Labels, listing
from jaxmdp._src.support.arrays import as_array
from jaxmdp._src.support.types import Input


def has_axes(data: Any) -> bool:
    """Whether `data` is a Series, a frame or a DataArray."""
    return any(hasattr(type(data), name) for name in ("iloc", "coords", "get_columns"))


def axes_of(data: Any) -> list[list]:
    """The labels along each axis. An axis that has none counts 0, 1, 2."""
    if hasattr(type(data), "iloc"):
        return [axis.tolist() for axis in data.axes]
    axes = [list(range(size)) for size in data.shape]
    if hasattr(type(data), "coords"):
        return [data.get_index(dim).tolist() for dim in data.dims]
    is_named = data.columns != [f"column_{position}" for position in axes[1]]
    return [axes[0], data.columns] if is_named else axes


def aligned(data: Input, name: str, labels: Labels, *layouts: str) -> Input:
    """`data` with the labelled axes in it put in the model's order, or itself if it has none.

    A layout has a letter for each axis: S for states, A for actions, and a dot for any other. The
    one with as many axes as `data` applies. Wrong shapes are left for the caller to refuse.
    """
    if not _holds_axes(data):
        return data
    ndim = as_array(data, name).ndim
    layout = next((layout for layout in layouts if len(layout) == ndim), None)
    return data if layout is None else _align(data, name, labels, layout)


def check_one_order(labels: Labels, given: Mapping[str, Input]) -> None:
    """Refuse axes that disagree on what is where, if no labels say which is right."""
    known = set(labels.states or ()), set(labels.actions or ())
    seen: list[tuple[str, list, set]] = []
    axes = [(name, keys) for name, data in given.items() for keys in _axes_in(data)]
    for name, keys in axes:
        if (members := set(keys)) in known or any(keys == other for _, other, _ in seen):
            continue
        for first, other, others in seen:
            subject = f"The axes of {name}" if first == name else f"{first} and {name}"
            if members == others:
                raise ValueError(
                    f"{subject} have the same labels in different orders: {_shown(other)} and "
                    f"{_shown(keys)}. Put them in one order with .reindex, or pass .to_numpy() "
                    "of each to read them by position."
                )
            if len(keys) == len(other) and members & others and not _is_numbered(keys):
                raise _different_states(subject, other, keys)
        seen.append((name, keys, members))


def _check_square(rows: list, columns: list, name: str) -> None:
    """Refuse a matrix from states to states whose axes name different ones, as a crosstab may."""
    texts, positions = [list(map(str, keys)) for keys in (rows, columns)], list(range(len(rows)))
    is_half_named = positions in (rows, columns) and not set(texts[0]) & set(texts[1])
    is_left_to_others = len(rows) != len(columns) or set(rows) == set(columns)
    if texts[0] != texts[1] and not is_half_named and not is_left_to_others:
        raise _different_states(f"The axes of {name}", rows, columns)


def _different_states(subject: str, first: list, second: list) -> ValueError:
    return ValueError(
        f"{subject} must name the same states in one order, but they are {_shown(first)} and "
        f"{_shown(second)}. Give each every state, as .reindex(index=states, columns=states, "
        "fill_value=0) does, or pass .to_numpy() to read them by position."
    )


def _is_numbered(keys: list) -> bool:
    return all(isinstance(key, Integral) and not isinstance(key, bool) for key in keys)


def _holds_axes(data: Any) -> bool:
    if not isinstance(data, list | tuple):
        return has_axes(data)
    return bool(data) and not isinstance(data[0], int | float) and any(map(_holds_axes, data))


def _axes_in(data: Any) -> list[list]:
    if has_axes(data):
        return axes_of(data)
    return [keys for part in data for keys in _axes_in(part)] if _holds_axes(data) else []


def _align(data: Any, name: str, labels: Labels, layout: str) -> Any:
    if not has_axes(data):
        if not _holds_axes(data):
            return data
        return [_align(part, f"{name}[{i}]", labels, layout[1:]) for i, part in enumerate(data)]
    array, axes = as_array(data, name), axes_of(data)
    of_states = [keys for keys, letter in zip(axes, layout, strict=True) if letter == "S"]
    if len(of_states) == 2 and labels.states is None:
        _check_square(of_states[0], of_states[1], name)
    for axis, (letter, keys) in enumerate(zip(layout, axes, strict=True)):
        if letter != ".":
            kind, known = ("state", labels.states) if letter == "S" else ("action", labels.actions)
            subject = f"The {'columns' if axis else 'index'} of {name}"
            order = _order(keys, known, subject, kind)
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
    # A file's header, and the columns of a polars frame, can only be text.
    found = [positions.get(label, positions.get(str(label))) for label in wanted]
    if found == numbers:
        return None
    if None not in found:
        if known is not None and not _is_numbered(keys):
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
    return f"[{listing(keys)}]"
