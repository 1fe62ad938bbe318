"""The columns of a table as users hold them: cells into numbers, and labels into indices."""

import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Set
from dataclasses import dataclass, field
from itertools import chain, count, pairwise
from numbers import Real
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int

from jaxmdp._src.model.labels import plain
from jaxmdp._src.support.checks import require
from jaxmdp._src.support.types import Input

Numbering = dict[Hashable, int]
"""The index of each label, in order."""


@dataclass(frozen=True)
class Columns:
    given: dict[str, Input]
    cells: dict[str, list | np.ndarray]
    _codes: dict[str, tuple[list[Hashable], Int[np.ndarray, "N"]]] = field(default_factory=dict)

    @classmethod
    def read(cls, **given: Input) -> Self:
        cells = {name: _as_cells(column, name) for name, column in given.items()}
        lengths = {name: len(column) for name, column in cells.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"The columns must be equally long, but their lengths are {lengths}.")
        if not any(lengths.values()):
            raise ValueError("The table has no rows.")
        _check_same_order(given)
        return cls(given, cells)

    def row(self, position: int) -> str:
        """A row as the user would look for it: by its pandas index, if any, and by its cells."""
        indexes = _indexes(self.given).values()
        name = next((_plain(index[position]) for index in indexes), position)
        shown = (f"{column} {_plain(cells[position])!r}" for column, cells in self.cells.items())
        return f"Row {name!r} ({', '.join(shown)})"

    def numbers(self, name: str) -> Float[np.ndarray, "N"]:
        cells = self.cells[name]
        try:
            numbers = (
                cells.astype(float) if isinstance(cells, np.ndarray) else np.fromiter(cells, float)
            )
        except TypeError, ValueError:
            numbers = np.fromiter(map(_number_or_nan, cells), float, len(cells))
        require(
            ~np.isnan(numbers),
            lambda i: (
                self._missing(name, i)
                if _is_missing(cells[i])
                else f"{self.row(i)} has a {name} that is not a number. Write it like 1234.5, or "
                "tell pandas.read_csv the file's decimal and thousands marks."
            ),
        )
        return numbers

    def numbering(self, *names: str) -> Numbering:
        """One numbering for the labels in all these columns, whatever the order of the rows."""
        labels = dict.fromkeys(chain.from_iterable(self._coded(name)[0] for name in names))
        _check_no_twins(labels, names[0])
        ordered, dtype = _sorted(labels), getattr(self.given[names[0]], "dtype", None)
        if getattr(dtype, "ordered", False) and not all(isinstance(one, Real) for one in ordered):
            ranked = dtype.categories  # type: ignore[union-attr]
            ordered = [*(_plain(label) for label in ranked if label in labels), *ordered]
        return {label: index for index, label in enumerate(dict.fromkeys(ordered))}

    def indices(self, name: str, numbering: Numbering) -> Int[np.ndarray, "N"]:
        labels, codes = self._coded(name)
        return np.fromiter(map(numbering.__getitem__, labels), np.int64)[codes]

    def _coded(self, name: str) -> tuple[list[Hashable], Int[np.ndarray, "N"]]:
        if name not in self._codes:
            labels, codes = self._codes[name] = _encode(self.cells[name], name)
            if any(missing := list(map(_is_missing, labels))):
                raise ValueError(self._missing(name, int(np.array(missing)[codes].argmax())))
        return self._codes[name]

    def _missing(self, name: str, position: int) -> str:
        return (
            f"{self.row(position)} has no {name}. Fill in the cell, or drop the row. If the file "
            "has a label such as NA or None there, pass keep_default_na=False to pandas.read_csv."
        )


def _as_cells(column: Input, name: str) -> list | np.ndarray:
    """An array if the column holds plain numbers, and otherwise a list."""
    is_column = isinstance(column, Iterable) and not isinstance(column, str | Mapping | Set)
    if not is_column or getattr(column, "ndim", 1) != 1:
        raise TypeError(
            f"{name} must be one column with a cell for each row, such as a list or "
            f"frame[{name!r}], not {type(column).__name__}{getattr(column, 'shape', '')}."
        )
    dtype = getattr(column, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind in "iuf" and not np.ma.isMaskedArray(column):
        return np.asarray(column)
    if isinstance(dtype, np.dtype) and not hasattr(column, "iloc"):
        # Not `tolist`, which turns times into integers, and which xarray lacks.
        array = np.asanyarray(column)
        return list(array) if dtype.kind in "Mm" else array.tolist()
    return column.tolist() if hasattr(column, "tolist") else list(column)


def _encode(cells: list | np.ndarray, name: str) -> tuple[list[Hashable], Int[np.ndarray, "N"]]:
    """The distinct labels, and the position of each cell among them."""
    if isinstance(cells, np.ndarray):
        labels, codes = np.unique(cells, return_inverse=True)
        return list(map(_plain, labels.tolist())), codes
    positions: Numbering = defaultdict(count().__next__)
    try:
        codes = np.fromiter(map(positions.__getitem__, cells), np.int64, len(cells))
    except TypeError as error:
        raise TypeError(
            f"{name} must hold labels such as numbers, text or tuples, but has an {error}."
        ) from error
    return list(map(_plain, positions)), codes


def _indexes(given: dict[str, Input]) -> dict[str, Any]:
    return {name: column.index for name, column in given.items() if hasattr(column, "iloc")}


def _check_same_order(given: dict[str, Input]) -> None:
    """pandas would pair shuffled Series by index, and NumPy by position, so neither is assumed."""
    for (first, one), (second, other) in pairwise(_indexes(given).items()):
        if not one.equals(other) and set(one) == set(other):
            raise ValueError(
                f"{first} and {second} have the same index in different orders. Put them in one "
                "frame to pair them by index, or pass .to_numpy() of each to pair them by position."
            )


def _plain(cell: Any) -> Any:
    """A Python value. pandas turns whole numbers into floats at will, so this turns them back."""
    cell = plain(cell) if isinstance(cell, np.generic) else cell
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell


def _is_missing(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    # NaN and NaT differ from themselves, and pandas.NA answers with itself.
    cell = _plain(cell)
    return cell is None or (cell == cell) is not True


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


def _check_no_twins(labels: Mapping[Hashable, Any], kind: str) -> None:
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
