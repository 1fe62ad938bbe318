"""Where a model's states lie on a grid, and which way its actions point."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxmdp._src.model import Model
from jaxmdp._src.support.checks import check_count

type Cells = Int[np.ndarray, "S 2"]
"""The row and column of each state."""
type Steps = Float[np.ndarray, "A 2"]
"""The change in row and column that each action aims at."""
type Moves = Iterable[str | tuple[int, int]] | None

_DIRECTIONS = {
    **dict.fromkeys(["up", "north"], (-1, 0)),
    **dict.fromkeys(["right", "east"], (0, 1)),
    **dict.fromkeys(["down", "south"], (1, 0)),
    **dict.fromkeys(["left", "west"], (0, -1)),
    "stay": (0, 0),
}
_MOST_CELLS_PER_STATE = 1000
"""Pairs of numbers that are more scattered than this are not a map."""
_HOW_TO_MOVE = (
    f"Pass moves= with one entry for each action: a step in (row, column), or one of "
    f"{', '.join(_DIRECTIONS)}. FrozenLake has moves=['left', 'down', 'right', 'up']."
)


def find_cells(model: Model, shape: tuple[int, int] | None) -> Cells | None:
    """From `shape`, filled row by row, or else from state labels (row, column)."""
    if shape is not None:
        if np.shape(shape) != (2,):
            raise ValueError(f"shape must be (rows, columns), not {shape!r}.")
        rows, columns = (check_count(size, "Each size in shape", 1) for size in shape)
        if rows * columns != model.num_states:
            raise ValueError(
                f"shape {(rows, columns)} has {rows * columns} cells, but the model has "
                f"{model.num_states} states. For a grid with gaps, give it state_labels "
                "(row, column) instead."
            )
        return np.stack(np.divmod(np.arange(model.num_states), columns), axis=1)
    if model.state_labels is None or not all(map(_is_pair, model.state_labels)):
        return None
    cells = np.array(model.state_labels)
    area = np.prod(np.ptp(cells, axis=0) + 1.0)
    return cells if area <= _MOST_CELLS_PER_STATE * len(cells) else None


def find_steps(model: Model, cells: Cells, moves: Moves) -> Steps:
    """From `moves`, or else from action labels that name directions and move that way."""
    if moves is not None:
        given = [moves] if isinstance(moves, str) else list(moves)
        if len(given) != model.num_actions:
            raise ValueError(
                f"moves has {len(given)} entries, but the model has {model.num_actions} actions."
            )
        return np.array([_read_move(move) for move in given], float)
    names = [str(label).lower() for label in model.action_labels or [None]]
    if not _DIRECTIONS.keys() >= set(names):
        raise ValueError(f"The model does not say which way its actions point. {_HOW_TO_MOVE}")
    steps = np.array([_DIRECTIONS[name] for name in names], float)
    if _is_turned(model, cells, steps):
        raise ValueError(
            "The actions do not move the way their labels say, with row 0 at the top. Are the "
            f"states (x, y) rather than (row, column)? {_HOW_TO_MOVE}"
        )
    return steps


def _is_pair(label: Any) -> bool:
    return (
        isinstance(label, tuple)
        and len(label) == 2
        and all(isinstance(part, int | np.integer) and not isinstance(part, bool) for part in label)
    )


def _read_move(move: Any) -> tuple[int, int]:
    if isinstance(move, str) and move.lower() in _DIRECTIONS:
        return _DIRECTIONS[move.lower()]
    if not isinstance(move, str) and np.shape(move) == (2,) and _is_pair(tuple(move)):
        return tuple(move)
    raise ValueError(f"moves holds {move!r}, which is not a move. {_HOW_TO_MOVE}")


def _is_turned(model: Model, cells: Cells, steps: Steps) -> bool:
    """Whether the transitions fit `steps` better once the grid is mirrored or rotated."""
    kernel, places = model.kernel, (cells - cells.min(axis=0)).astype(float)
    arrivals = np.stack([kernel.expect(jnp.asarray(place)) for place in places.T], axis=-1)
    # Clipping keeps a few long jumps, such as falls from a cliff, from outvoting the steps.
    drift = np.clip(arrivals - places[:, None], -1, 1) * model.parts.playable()[..., None]
    agreement = drift.mean(axis=0).T @ steps
    straight, crossed = np.diag(agreement), np.diag(agreement[::-1])
    return max(np.abs(straight).sum(), np.abs(crossed).sum()) > straight.sum() + 0.01
