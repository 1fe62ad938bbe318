"""Gridworlds drawn as text."""

from collections.abc import Iterable, Mapping

import numpy as np
from jaxtyping import Shaped

from jaxmdp._src.model import MDP, Sparse
from jaxmdp._src.support.checks import check_fits
from jaxmdp._src.support.types import Input

MOVES = {"up": (-1, 0), "right": (0, 1), "down": (1, 0), "left": (0, -1)}

_WALL, _FLOOR, _START = "#", ".", "S"


def gridworld(
    layout: str | Iterable[str],
    *,
    rewards: Mapping[str, float] | None = None,
    terminal: str = "GX",
    slip: float = 0.0,
    step_reward: float = 0.0,
    sparse: bool = True,
) -> MDP:
    """A grid whose states are its open cells, row by row, labelled (row, column).

    Args:
        layout: lines of "#" for a wall, "." for floor, "S" for a start, and the characters of
            `rewards` and `terminal`. Spaces are ignored. Without an "S", any cell may start.
        rewards: what landing on each character pays. By default "G" pays 1 and "X" pays −1.
        terminal: the characters that end an episode.
        slip: the chance of moving sideways instead, split evenly between the two sides.
        step_reward: paid on every move. A move into a wall or off the grid stays put.
        sparse: whether to store a table of successors, or else a full array.

    Returns:
        A model whose actions are up, right, down and left.

    Raises:
        ValueError: for rows of different lengths, an unknown character, or no open cell.

    Example:
        >>> gridworld(["S.#", "..G"]).state_labels
        ((0, 0), (0, 1), (1, 0), (1, 1), (1, 2))
    """
    rewards = {"G": 1.0, "X": -1.0} if rewards is None else rewards
    if not 0 <= slip <= 1:
        raise ValueError(f"slip must be between 0 and 1, not {slip}.")
    grid = _read_layout(layout, {_WALL, _FLOOR, _START, *rewards, *terminal})
    cells, kinds = np.argwhere(grid != _WALL), grid[grid != _WALL]
    states = np.arange(len(cells))
    state_at = np.full(np.add(grid.shape, 1), -1)  # The extra row and column are off the grid.
    state_at[tuple(cells.T)] = states
    targets = np.stack([state_at[tuple((cells + move).T)] for move in MOVES.values()], axis=1)
    targets = np.where(targets < 0, states[:, None], targets)

    turns, chances = ([0, 1, -1], [1 - slip, slip / 2, slip / 2]) if slip else ([0], [1.0])
    next_states = targets[:, np.add.outer(np.arange(len(MOVES)), turns) % len(MOVES)]
    probabilities = np.broadcast_to(chances, next_states.shape)
    is_terminal, is_start = np.isin(kinds, list(terminal)), kinds == _START
    on_arrival = np.array([step_reward + rewards.get(kind, 0) for kind in kinds])
    transitions: Input
    arrivals: Input
    if sparse:
        transitions = Sparse(next_states, probabilities)
        paid = np.where(is_terminal[:, None, None], 0, on_arrival[next_states])
        arrivals = Sparse(next_states, paid)
    else:
        shape = len(states), len(MOVES), len(states)
        check_fits("The transitions", shape, 8, "Pass sparse=True.")
        transitions = np.zeros(shape)
        arrivals = np.broadcast_to(np.outer(~is_terminal, on_arrival)[:, None], shape)
        rows = states[:, None, None], np.arange(len(MOVES))[:, None]
        np.add.at(transitions, (*rows, next_states), probabilities)
    return MDP(
        transitions,
        arrivals,
        initial=is_start / is_start.sum() if is_start.any() else None,
        terminal=is_terminal,
        state_labels=map(tuple, cells.tolist()),
        action_labels=MOVES,
    )


def _read_layout(
    layout: str | Iterable[str], known: set[str]
) -> Shaped[np.ndarray, "rows columns"]:
    lines = layout.splitlines() if isinstance(layout, str) else layout
    rows = [row for line in lines if (row := "".join(line.split()))]
    for number, row in enumerate(rows):
        if len(row) != len(rows[0]):
            raise ValueError(
                f"Row {number} of the layout has {len(row)} cells, but row 0 has {len(rows[0])}."
            )
        if unknown := sorted(set(row) - known):
            raise ValueError(
                f"Row {number} of the layout has {unknown[0]!r}. List it in rewards or terminal."
            )
    if not set("".join(rows)) - {_WALL}:
        raise ValueError("The layout has no open cell.")
    return np.array([list(row) for row in rows])
