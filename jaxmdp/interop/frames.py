"""Results as pandas frames, labelled with a model's states and actions."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Float

from jaxmdp.control.path import DiscountPath
from jaxmdp.control.solution import Solution
from jaxmdp.evaluation.rollout import Rollout
from jaxmdp.model import Model
from jaxmdp.model.process import check_model
from jaxmdp.support.arrays import as_array, is_integer
from jaxmdp.support.extras import need
from jaxmdp.support.types import Input

if TYPE_CHECKING:
    import pandas

_Gammas: TypeAlias = Float[np.ndarray, "G"] | None

_ENDINGS = ("S", "A"), ("S",), ()
"""The axes that an array may end with. Where several fit its shape, the first is taken."""


class _Field(NamedTuple):
    """An array, and the names of its last axes: one of `_ENDINGS`."""

    array: np.ndarray
    ending: tuple[str, ...]

    @property
    def leading(self) -> tuple[int, ...]:
        return self.array.shape[: self.array.ndim - len(self.ending)]


def to_frame(
    model: Model, result: Any, *, gammas: Input = None, axes: Sequence[str] | None = None
) -> "pandas.DataFrame":
    """A frame with a row for each state, and for each entry of any axes before the state's.

    An (S, A) table gets a column for each action. Integer actions, and the states of a rollout,
    are shown by their labels. The scalars of a named result repeat down their column, and its
    fields that are neither scalars nor given by state, such as a history, are left out. A
    `DiscountPath` is indexed by its intervals of γ.

    Args:
        result: an array, a named tuple such as a `Solution` or a `Rollout`, or a dict of arrays.
        gammas: those of the sweep that gave `result`.
        axes: names for the axes before the state's, such as ["time"]. They also settle a shape
            that can be read two ways, which is otherwise read with the fewest such axes.

    >>> import jaxmdp as jm
    >>> forest = jm.examples.forest()
    >>> to_frame(forest, forest.rewards).loc[2].to_dict()
    {'wait': 4.0, 'cut': 2.0}
    """
    pd = need("pandas", "pandas")
    check_model(model)
    gammas = None if gammas is None else _read_gammas(gammas)
    axes = [axes] if isinstance(axes, str) else axes
    fields = _read_fields(model, result, gammas, axes)
    leading = max((field.leading for field in fields.values()), key=len)
    names = _name_axes(result, leading, gammas) if axes is None else list(axes)
    _check_axes(fields, leading, names, gammas)

    ticks = {} if gammas is None else {"gamma": gammas}
    if isinstance(result, DiscountPath):
        ticks[names[0]] = pd.IntervalIndex.from_breaks([0.0, *result.breakpoints, 1], closed="left")
    levels = [
        pd.Index(ticks.get(name, range(size)), name=name)
        for name, size in zip(names, leading, strict=True)
    ]
    if any(field.ending for field in fields.values()):
        states = model.state_labels or range(model.num_states)
        levels.append(pd.Index(states, name="state", tupleize_cols=False))
    shape = tuple(map(len, levels))

    columns = {}
    for name, field in fields.items():
        for heading, array in _split_by_action(model, name, field, len(fields) == 1).items():
            padded = array.reshape(array.shape + (1,) * (len(shape) - array.ndim))
            columns[heading] = _labelled(model, name, np.broadcast_to(padded, shape).flatten(), pd)
    if len(levels) > 1:
        levels = [pd.MultiIndex.from_product(levels)]
    frame = pd.DataFrame(dict(enumerate(columns.values())), index=levels[0] if levels else None)
    return frame.set_axis(pd.Index(list(columns), tupleize_cols=False), axis="columns")


def _read_gammas(gammas: Input) -> Float[np.ndarray, "G"]:
    """As they print, so that a float32 0.9 is found by `.loc[0.9]`."""
    given = np.asarray(as_array(gammas, "gammas")).ravel()
    return (given.astype(str) if given.dtype == np.float32 else given).astype(float)


def _read_fields(
    model: Model, result: Any, gammas: _Gammas, axes: Sequence[str] | None
) -> dict[str, _Field]:
    def by_shape(array: np.ndarray) -> _Field | None:
        for field in (_Field(array, ending) for ending in _ENDINGS):
            if axes is not None:
                leads_well = len(field.leading) == len(axes)
            else:
                leads_well = (
                    bool(field.ending) if gammas is None else len(gammas) in field.leading[:2]
                )
            if _fits(model, field) and (leads_well or array.ndim == 0):
                return field
        return None

    if isinstance(result, Rollout):
        shown = result._fields if model.has_actions else ("states", "rewards")
        return {name: _Field(np.asarray(getattr(result, name)), ()) for name in shown}

    fields: dict[str, _Field] = {}
    is_record = hasattr(result, "_asdict")
    declared = _declared_endings(result)
    for name, array in _named_arrays(model, result).items():
        if declared and name not in declared:
            continue
        field = _Field(array, declared[name]) if declared else by_shape(array)
        if field is not None and _fits(model, field):
            fields[name] = field
        elif field is not None or not is_record:
            raise ValueError(_misfit(model, f"{name} has shape {array.shape}, which", gammas))
    if not any(field.array.ndim for field in fields.values()):
        raise ValueError(_misfit(model, "The result", gammas))
    return fields


def _named_arrays(model: Model, result: Any) -> dict[str, np.ndarray]:
    if hasattr(result, "_asdict"):
        kinds = jax.Array | np.ndarray | np.generic | list | float | int
        result = {name: part for name, part in result._asdict().items() if isinstance(part, kinds)}
    if isinstance(result, Mapping):
        return {name: np.asarray(as_array(part, name)) for name, part in result.items()}
    array = np.asarray(as_array(result, "result"))
    # Integers for each state are a policy here, as they are everywhere else.
    is_policy = is_integer(array) and array.shape != (model.num_states, model.num_actions)
    return {"actions" if is_policy and model.has_actions else "values": array}


def _declared_endings(result: Any) -> dict[str, tuple[str, ...]]:
    """From jaxtyping annotations, which tell a history of length S from values. Shapes cannot."""
    declared = {
        name: tuple(annotation.dim_str.split())
        for name, annotation in getattr(type(result), "__annotations__", {}).items()
        if hasattr(annotation, "dim_str")
    }
    return {
        name: ending
        for name, axes in declared.items()
        for ending in _ENDINGS
        if ending in (axes[-2:], axes[-1:])
    }


def _fits(model: Model, field: _Field) -> bool:
    sizes = {"S": model.num_states, "A": model.num_actions if model.has_actions else None}
    return field.array.shape[len(field.leading) :] == tuple(map(sizes.get, field.ending))


def _misfit(model: Model, subject: str, gammas: _Gammas) -> str:
    after = "" if gammas is None else f", after an axis of {len(gammas)} gammas"
    return (
        f"{subject} does not end in an axis of {model.num_states} states, or in that and one of "
        f"{model.num_actions} actions{after}. Pass the model that gave it, and a sweep's gammas."
    )


def _name_axes(result: Any, leading: tuple[int, ...], gammas: _Gammas) -> list[str]:
    """An axis that nothing identifies is named by its position."""
    if isinstance(result, DiscountPath):
        return ["gamma"]
    names = [f"axis_{position}" for position in range(len(leading))]
    is_timed = isinstance(result, Rollout) or (
        isinstance(result, Solution) and result.values.ndim > result.error_bound.ndim + 1
    )
    if is_timed:
        names[-1] = "time"
    if gammas is not None:
        swept = leading[: len(leading) - is_timed][:2]
        if swept[1:] == gammas.shape:
            names[:2] = "policy", "gamma"
        elif swept[:1] == gammas.shape:
            names[0] = "gamma"
    return names


def _check_axes(
    fields: dict[str, _Field], leading: tuple[int, ...], names: list[str], gammas: _Gammas
) -> None:
    for name, field in fields.items():
        if field.leading != leading[: len(field.leading)] or (
            field.ending and field.leading != leading
        ):
            raise ValueError(
                f"{name} has the leading axes {field.leading}, but another field has {leading}. "
                "Make a frame of each."
            )
    if len(names) != len(leading):
        raise ValueError(f"axes must name the leading axes {leading}, but it is {names}.")
    if gammas is not None and dict(zip(names, leading, strict=True)).get("gamma") != len(gammas):
        raise ValueError(
            f"There are {len(gammas)} gammas, but the leading axes {names} have sizes {leading}. "
            "Pass the gammas of the sweep, and if you pass axes, call one 'gamma'."
        )


def _split_by_action(
    model: Model, name: str, field: _Field, is_alone: bool
) -> dict[Any, np.ndarray]:
    if "A" not in field.ending:
        return {name: field.array}
    return {
        label if is_alone else f"{name}[{label}]": field.array[..., action]
        for action, label in enumerate(model.action_labels or range(model.num_actions))
    }


def _labelled(model: Model, name: str, column: np.ndarray, pd: Any) -> Any:
    labels = {"states": model.state_labels, "actions": model.action_labels}.get(name)
    if labels is None or not is_integer(column):
        return column
    if column.max(initial=0) >= len(labels):
        raise ValueError(
            f"These integers are read as {name}, but reach {column.max()} where the model has "
            f"{len(labels)}. If they are something else, name them: {{'counts': array}}."
        )
    # The −1 of a failed batch member becomes a missing cell, and not the last label.
    return pd.Series(labels).reindex(column).array
