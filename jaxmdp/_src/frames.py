"""Results as pandas frames, labelled with a model's states and actions."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float
lazy import pandas as pd

from jaxmdp._src.control.solution import Solution
from jaxmdp._src.discount_path.path import DiscountPath
from jaxmdp._src.model import Model
from jaxmdp._src.model.policy import Softmax
from jaxmdp._src.model.process import check_model
from jaxmdp._src.sampling.rollout import Rollout
from jaxmdp._src.sampling.trajectories import Trajectories
from jaxmdp._src.support.arrays import as_array, is_integer
from jaxmdp._src.support.types import Input

type _Gammas = Float[np.ndarray, "G"] | None

_ENDINGS = ("S", "A"), ("S",), ()
"""The axes that an array may end with."""


class _Field(NamedTuple):
    """An array, and the names of its last axes: one of `_ENDINGS`."""

    array: np.ndarray
    ending: tuple[str, ...]

    @property
    def leading(self) -> tuple[int, ...]:
        return self.array.shape[: self.array.ndim - len(self.ending)]


def to_frame(
    model: Model, result: Any, *, gammas: Input = None, axes: Sequence[str] | None = None
) -> pd.DataFrame:
    """A frame with a row for each state, and for each entry of any axes before the state's.

    An (S, A) table gets a column for each action. Integer actions, and the states of a rollout,
    are shown by their labels. The scalars of a named result repeat down their column, and its
    fields that are neither scalars nor given by state, such as a history, are left out. A
    `DiscountPath` is indexed by its intervals of γ.

    Args:
        model: the model that gave `result`.
        result: an array, a named tuple such as a `Solution` or `Trajectories`, or a dict of arrays.
        gammas: those of the sweep that gave `result`.
        axes: names for the axes before the state's, such as ["time"]. A shape that can be read
            two ways is refused without them; [] says that there are none.

    Returns:
        A pandas frame that owns its data.

    Raises:
        ValueError: if the result does not fit the model, or its shape can be read two ways.
        TypeError: for a `Softmax`. Pass its probabilities or its logits.

    Example:
        >>> import jaxmdp as jm
        >>> forest = jm.examples.forest()
        >>> to_frame(forest, forest.rewards).loc[2].to_dict()
        {'wait': 4.0, 'cut': 2.0}
    """
    check_model(model)
    if isinstance(result, Softmax):  # It may be a policy, or the gradient in one.
        raise TypeError(
            "to_frame takes no Softmax. Pass jaxmdp.softmax_policy(model, result.logits) for its "
            "probabilities, or result.logits for the logits or a gradient in them."
        )
    gammas = None if gammas is None else _read_gammas(gammas)
    axes = [axes] if isinstance(axes, str) else axes
    fields = _read_fields(model, result, gammas, axes)
    leading = max((field.leading for field in fields.values()), key=len)
    names = _name_axes(model, result, leading, gammas) if axes is None else list(axes)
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
            columns[heading] = _labelled(model, name, np.broadcast_to(padded, shape).flatten())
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
    if isinstance(result, Rollout | Trajectories):
        shown = [name for name in result._fields if model.has_actions or name != "actions"]
        return {name: _Field(np.asarray(getattr(result, name)), ()) for name in shown}

    fields: dict[str, _Field] = {}
    is_record = hasattr(result, "_asdict")
    declared = _declared_endings(result)
    arrays = _named_arrays(model, result)
    readings = {name: _readings(model, array, gammas, axes) for name, array in arrays.items()}
    certain = {
        fits[0].leading for fits in readings.values() if len(fits) == 1 and fits[0].array.ndim
    }

    def by_shape(name: str) -> _Field | None:
        # The fields of one result share their leading axes, so one can settle another.
        fits = [field for field in readings[name] if field.leading in certain] or readings[name]
        if len(fits) > 1:
            options = [(_likely_axes(field.leading, gammas), field.ending) for field in fits]
            raise _ambiguous(f"{name} has shape {arrays[name].shape}", options)
        return fits[0] if fits else None

    for name, array in arrays.items():
        if declared and name not in declared:
            continue
        field = _Field(array, declared[name]) if declared else by_shape(name)
        if field is not None and _fits(model, field):
            fields[name] = field
        elif field is not None or not is_record:
            raise ValueError(_misfit(model, f"{name} has shape {array.shape}, which", gammas))
    if not any(field.array.ndim for field in fields.values()):
        raise ValueError(_misfit(model, "The result", gammas))
    return fields


def _readings(
    model: Model, array: np.ndarray, gammas: _Gammas, axes: Sequence[str] | None
) -> list[_Field]:
    """Every way in which the array's shape can be read."""
    fits = [field for ending in _ENDINGS if _fits(model, field := _Field(array, ending))]
    if array.ndim == 0:
        return fits
    if axes is not None:
        return [field for field in fits if len(field.leading) == len(axes)]
    if gammas is None:
        return [field for field in fits if field.ending]
    fits = [field for field in fits if len(gammas) in field.leading[: 1 + model.has_actions]]

    def is_explained(field: _Field) -> bool:
        """Whether it is given by state, or is one number for each member of the sweep."""
        is_sweep = len(field.leading) <= 1 + model.has_actions and field.leading[-1] == len(gammas)
        return is_sweep or bool(field.ending)

    return list(filter(is_explained, fits)) or fits


def _likely_axes(leading: tuple[int, ...], gammas: _Gammas) -> list[str]:
    swept = [] if gammas is None else ["policy"] * (leading[1:2] == gammas.shape) + ["gamma"]
    return swept + [f"axis_{position}" for position in range(len(swept), len(leading))]


def _ambiguous(subject: str, options: list[tuple[list[str], tuple[str, ...]]]) -> ValueError:
    words = {"S": "state", "A": "action"}
    ways = [
        f"axes={names} for ({', '.join([*names, *(words[axis] for axis in ending)])})"
        for names, ending in options
    ]
    return ValueError(
        f"{subject}, which can be read in more than one way. Pass {', or '.join(ways)}."
    )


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
    """The axes that a result of this package declares for the fields that a frame should show."""
    declared = getattr(result, "_axes", {}) if isinstance(result, tuple) else {}
    return {name: tuple(axes.split()) for name, axes in declared.items() if axes is not None}


def _fits(model: Model, field: _Field) -> bool:
    sizes = {"S": model.num_states, "A": model.num_actions if model.has_actions else None}
    return field.array.shape[len(field.leading) :] == tuple(map(sizes.get, field.ending))


def _misfit(model: Model, subject: str, gammas: _Gammas) -> str:
    after = "" if gammas is None else f", after an axis of {len(gammas)} gammas"
    return (
        f"{subject} does not end in an axis of {model.num_states} states, or in that and one of "
        f"{model.num_actions} actions{after}. Pass the model that gave it, and a sweep's gammas."
    )


def _name_axes(model: Model, result: Any, leading: tuple[int, ...], gammas: _Gammas) -> list[str]:
    """An axis that nothing identifies is named by its position."""
    if isinstance(result, DiscountPath):
        return ["gamma"]
    names = [f"axis_{position}" for position in range(len(leading))]
    if isinstance(result, Trajectories) and len(leading) <= 2 and gammas is None:
        return ["time", "batch"][: len(leading)]
    is_timed = isinstance(result, Rollout) or (
        isinstance(result, Solution) and result.values.ndim > result.error_bound.ndim + 1
    )
    if is_timed:
        names[-1] = "time"
    if gammas is not None:
        swept = leading[: len(leading) - is_timed][: 1 + model.has_actions]
        if swept == gammas.shape * 2 and not _declared_endings(result):
            options = ["policy", "gamma", *names[2:]], ["gamma", *names[1:]]
            raise _ambiguous(f"The leading axes are {leading}", [(o, ()) for o in options])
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


def _labelled(model: Model, name: str, column: np.ndarray) -> Any:
    states = model.state_labels
    labels = {"states": states, "next_states": states, "actions": model.action_labels}.get(name)
    if labels is None or not is_integer(column):
        return column
    if column.max(initial=0) >= len(labels):
        raise ValueError(
            f"These integers are read as {name}, but reach {column.max()} where the model has "
            f"{len(labels)}. If they are something else, name them: {{'counts': array}}."
        )
    # The −1 of a failed batch member becomes a missing cell, and not the last label.
    return pd.Series(labels).reindex(column).array
