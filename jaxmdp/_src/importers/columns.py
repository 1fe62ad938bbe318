"""The columns of a table as users hold them: cells into numbers, and labels into indices."""

import unicodedata
from collections.abc import Hashable, Iterable, Mapping, Set
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np
from jaxtyping import Float, Int
lazy import pandas as pd

from jaxmdp._src.model.labels import plain
from jaxmdp._src.support.checks import require
from jaxmdp._src.support.types import Input

type Numbering = dict[Hashable, int]
"""The index of each label, in order."""


def read_columns(**given: Input) -> pd.DataFrame:
    """One frame, paired by position. It has the index of the first Series, for errors."""
    columns = {name: _as_series(column, name) for name, column in given.items()}
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The columns must be equally long, but their lengths are {lengths}.")
    if not any(lengths.values()):
        raise ValueError("The table has no rows.")
    indexes = {name: column.index for name, column in given.items() if hasattr(column, "iloc")}
    # pandas would pair shuffled Series by index, and NumPy by position, so neither is assumed.
    for (first, one), (second, other) in pairwise(indexes.items()):
        if not one.equals(other) and set(one) == set(other):
            raise ValueError(
                f"{first} and {second} have the same index in different orders. Put them in one "
                "frame to pair them by index, or pass .to_numpy() of each to pair them by position."
            )
    table = pd.DataFrame(columns, copy=False)
    return table.set_axis(next(iter(indexes.values()), table.index))


def describe_row(table: pd.DataFrame, position: int) -> str:
    shown = (f"{name} {_plain(cells.iloc[position])!r}" for name, cells in table.items())
    return f"Row {_plain(table.index[position])!r} ({', '.join(shown)})"


def read_numbers(table: pd.DataFrame, name: str) -> Float[np.ndarray, "N"]:
    try:
        numbers = table[name].to_numpy(float)
    except TypeError, ValueError:
        numbers = np.fromiter(map(_number_or_nan, table[name]), float)
    require(
        ~np.isnan(numbers),
        lambda i: (
            _missing(table, name, i)
            if _is_blank(table[name].iloc[i])
            else f"{describe_row(table, i)} has a {name} that is not a number. Write it like "
            "1234.5, or tell pandas.read_csv the file's decimal and thousands marks."
        ),
    )
    return numbers


def number_labels(table: pd.DataFrame, *names: str) -> tuple[Numbering, Int[np.ndarray, "C N"]]:
    """One numbering for these columns, whatever the order of the rows, and each cell's number."""
    try:
        codes, found = pd.concat([table[name] for name in names]).array.factorize()
    except TypeError as error:
        raise TypeError(
            f"{' and '.join(names)} must hold labels such as numbers, text or tuples: {error}."
        ) from error
    labels, codes = list(map(_plain, found.tolist())), codes.reshape(len(names), -1)
    is_blank = np.array([*map(_is_blank, labels), True])  # A missing cell has the code −1.
    require(~is_blank[codes], lambda column, i: _missing(table, names[column], i))
    _check_no_twins(labels, names[0])
    ordered, dtype = _sorted(labels), table[names[0]].dtype
    if getattr(dtype, "ordered", False) and not all(isinstance(one, Real) for one in ordered):
        ordered = [*map(_plain, dtype.categories.intersection(labels, sort=False)), *ordered]
    numbering = {label: index for index, label in enumerate(dict.fromkeys(ordered))}
    return numbering, np.array([numbering[label] for label in labels])[codes]


def _as_series(column: Input, name: str) -> pd.Series:
    is_column = isinstance(column, Iterable) and not isinstance(column, str | Mapping | Set)
    if not is_column or getattr(column, "ndim", 1) != 1:
        raise TypeError(
            f"{name} must be one column with a cell for each row, such as a list or "
            f"frame[{name!r}], not {type(column).__name__}{getattr(column, 'shape', '')}."
        )
    if isinstance(column, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        return pd.Series(column).reset_index(drop=True)
    if isinstance(getattr(column, "dtype", None), np.dtype):
        column = np.asanyarray(column)
    # As objects, dates and huge integers stay the labels that the user wrote.
    is_numeric = isinstance(column, np.ndarray) and column.dtype.kind in "iuf"
    return pd.Series(column) if is_numeric else pd.Series(list(column), dtype=object)


def _missing(table: pd.DataFrame, name: str, position: int) -> str:
    return (
        f"{describe_row(table, position)} has no {name}. Fill in the cell, or drop the row. If the "
        "file has a label such as NA or None there, pass keep_default_na=False to pandas.read_csv."
    )


def _plain(cell: Any) -> Any:
    """A Python value. pandas turns whole numbers into floats at will, so this turns them back."""
    cell = plain(cell) if isinstance(cell, np.generic) else cell
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell


def _is_blank(cell: Any) -> bool:
    return not cell.strip() if isinstance(cell, str) else pd.isna(cell) is True


def _number_or_nan(cell: Any) -> float:
    try:
        return float(cell)
    except TypeError, ValueError:
        return np.nan


def _sorted(labels: Iterable[Any]) -> list[Hashable]:
    try:
        return sorted(labels)
    except TypeError:
        numbers = sorted(label for label in labels if isinstance(label, Real))
        return numbers + sorted((label for label in labels if not isinstance(label, Real)), key=str)


def _check_no_twins(labels: list[Hashable], kind: str) -> None:
    """Refuse labels that look alike in a file, and so were probably meant to be one."""
    texts = [label for label in labels if isinstance(label, str)]
    if not texts:
        return
    others = {str(label): label for label in labels if not isinstance(label, str)}
    seen: dict[str, str] = {}
    for text in texts:
        tidy = unicodedata.normalize("NFC", " ".join(text.split()))
        if (twin := seen.setdefault(tidy, text)) != text:
            raise ValueError(
                f"The {kind} labels {twin!r} and {text!r} differ only in whitespace or in how an "
                "accent is encoded. Spell them alike, with .str.strip() or .str.normalize('NFC')."
            )
        if others and (spellings := {tidy, str(_plain(_number_or_nan(tidy)))} & others.keys()):
            raise ValueError(
                f"The {kind} labels {others[spellings.pop()]!r} and {text!r} differ only in type. "
                "Give the columns one type, for example with dtype=str in pandas.read_csv."
            )
