"""Heat maps over states, with a policy's arrows."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Shaped

from jaxmdp._src.model import Model
from jaxmdp._src.model.alignment import aligned
from jaxmdp._src.model.policy import Softmax, read_policy
from jaxmdp._src.model.process import check_model, in_default_float
from jaxmdp._src.support.arrays import is_integer
from jaxmdp._src.support.checks import check_entries, check_shape
from jaxmdp._src.support.types import Input
from jaxmdp.plot.canvas import (
    Axes,
    axes,
    check_concrete,
    matplotlib,
    name_ticks,
    read_finite,
    read_numbers,
)
from jaxmdp.plot.grid import Cells, Moves, Steps, find_cells, find_steps

type _Texts = Shaped[np.ndarray, "S"]

_WALL_COLOR = "0.7"
_MOST_NUMBERED = 12
"""Cells along a side, beyond which their numbers would not fit."""
_MOST_ARROWS = 32
"""Cells along a side, beyond which only a lattice of them gets arrows."""
_ARROW_LENGTH = 0.42
_LEAST_PROBABILITY = 0.05
"""A shorter arrow would be drawn as a dot, like a move that stays put."""
_MOST_COLUMNS = 200
"""Of a table of states, so that each is at least a pixel wide."""
_ONE_AT_A_TIME = "With a horizon or a batch, pick one entry of the first axis."


def values(
    model: Model,
    values: Input,
    policy: Input = None,
    *,
    shape: tuple[int, int] | None = None,
    moves: Moves = None,
    ax: Axes | None = None,
) -> Axes:
    """V(s) on a grid, with an arrow for each action of `policy`, whose area is its probability.

    Args:
        model: an MRP or an MDP whose states lie on a grid.
        values: (S,) numbers. A cell whose value is −inf is black.
        policy: (S, A) probabilities or (S,) actions, drawn as arrows.
        shape: (rows, columns), which the states fill row by row. By default the state labels
            are read as (row, column), and the cells that they leave out are walls.
        moves: where each action points: "up", "right", "down", "left", "stay", or a step in
            (row, column). By default the action labels must be such names.
        ax: the axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: a value is NaN, or the grid or the moves cannot be found.
        TypeError: an argument is traced, or of the wrong kind.

    Example:
        >>> import jaxmdp as jm
        >>> mdp = jm.examples.gridworld(["S.G"])
        >>> jm.plot.values(mdp, [0.9, 1, 0], [1, 1, 1]).get_xlabel()
        'column'
    """
    model = _read_model(model)
    numbers = read_finite(aligned(values, "values", model.labels, "S"), "values", or_minus_inf=True)
    check_shape(numbers, "values", (model.num_states,), hint=_ONE_AT_A_TIME)
    grid = _Grid.read(model, find_cells(model, shape), policy, moves)
    return grid.draw(ax, numbers, "value", cmap="viridis")


def occupancy(
    model: Model,
    occupancy: Input,
    policy: Input = None,
    *,
    shape: tuple[int, int] | None = None,
    moves: Moves = None,
    ax: Axes | None = None,
) -> Axes:
    """ρ(s) or ρ(s, a) as a heat map.

    On a grid, a cell shows the total of its state. Any other model gets a table of actions by
    states. The colours follow the square root, so that rare visits can be told from none.

    Args:
        model: an MRP or an MDP.
        occupancy: (S,) or (S, A), normalised or not.
        policy: (S, A) probabilities or (S,) actions, drawn as arrows.
        shape: (rows, columns), which the states fill row by row. By default the state labels
            are read as (row, column), and the cells that they leave out are walls.
        moves: where each action points: "up", "right", "down", "left", "stay", or a step in
            (row, column). By default the action labels must be such names.
        ax: the axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: an entry is negative or not finite, or a policy has no grid to go on.
        TypeError: an argument is traced, or of the wrong kind.

    Example:
        >>> import jaxmdp as jm
        >>> jm.plot.occupancy(jm.MRP([[0, 1], [1, 0]], [0, 0]), [0.7, 0.3]).get_xlabel()
        'state'
    """
    model = _read_model(model)
    mass = read_finite(aligned(occupancy, "occupancy", model.labels, "S", "SA"), "occupancy")
    check_shape(mass, "occupancy", (model.num_states,), model.kernel.shape, hint=_ONE_AT_A_TIME)
    # Rounding may leave an unvisited state just below zero.
    check_entries(mass, "occupancy", mass >= -1e-6 * mass.max(), "at least 0")
    table = np.maximum(mass, 0).reshape(model.num_states, -1)
    cells = find_cells(model, shape)
    if cells is None and policy is None:
        return _draw_table(ax, model, table, by_action=mass.ndim == 2)
    grid, totals = _Grid.read(model, cells, policy, moves), table.sum(axis=1)
    return grid.draw(ax, totals, "occupancy", **_mass_colors(totals))


def _mass_colors(mass: Float[np.ndarray, "..."]) -> dict[str, Any]:
    return {"cmap": "magma", "norm": matplotlib("colors").PowerNorm(0.5, 0, mass.max() or 1)}


def _draw_table(
    ax: Axes | None, model: Model, table: Float[np.ndarray, "S A"], *, by_action: bool
) -> Axes:
    num_states, num_actions = table.shape
    # Resampling the image instead would lose a state that holds most of the mass.
    run = -(-num_states // _MOST_COLUMNS)
    peaks = np.maximum.reduceat(table, np.arange(0, num_states, run))
    extent = -0.5, run * len(peaks) - 0.5, num_actions - 0.5, -0.5

    ax = axes(ax, (6.4, min(1.8 + 0.3 * num_actions, 4.8)))
    image = ax.imshow(
        peaks.T, aspect="auto", extent=extent, interpolation="nearest", **_mass_colors(peaks)
    )
    ax.figure.colorbar(image, ax=ax, label="occupancy")
    pooling = f" (a stripe shows the largest of {run:,})" * (run > 1)
    ax.set(xlabel=f"state{pooling}", yticks=[])
    name_ticks(ax.xaxis, model.state_labels)
    if by_action:
        ax.set_ylabel("action")
        name_ticks(ax.yaxis, model.action_labels)
    return ax


def _read_model(model: Model) -> Model:
    check_model(model)
    check_concrete(model, "The model")
    return in_default_float(model)


class _Grid(NamedTuple):
    model: Model
    cells: Cells
    arrows: tuple[Float[np.ndarray, "S A"], Steps] | None
    """The probability of each action, and where it points."""

    @classmethod
    def read(cls, model: Model, cells: Cells | None, policy: Input, moves: Moves) -> "_Grid":
        if cells is None:
            raise ValueError(
                "The states are not labelled (row, column), so they have no grid. Pass "
                f"shape=(rows, columns), or shape=(1, {model.num_states}) for a single row."
            )
        if policy is None:
            return cls(model, cells, None)
        given = policy.logits if isinstance(policy, Softmax) else policy
        if (numbers := read_numbers(given, "policy")).ndim > 2:
            check_shape(numbers, "policy", model.kernel.shape, hint=_ONE_AT_A_TIME)
        table, _ = read_policy(model, policy)
        if is_integer(table):
            table = table[:, None] == np.arange(model.num_actions)
        table = np.where(np.asarray(model.terminal)[:, None], 0.0, table)
        return cls(model, cells, (table, find_steps(model, cells, moves)))

    @property
    def shape(self) -> tuple[int, int]:
        return tuple(np.ptp(self.cells, axis=0) + 1)

    def draw(
        self, ax: Axes | None, numbers: Float[np.ndarray, "S"], name: str, **colors: Any
    ) -> Axes:
        (rows, columns), (top, left) = self.shape, self.cells.min(axis=0)
        inches = min(0.8, 6.4 / columns, 5.6 / rows)
        ax = axes(ax, (columns * inches + 1.6, max(rows * inches, 1.2) + 0.6))
        # Terminal states are worth 0 by definition. In colour, a goal would look the worst.
        is_blank = np.asarray(self.model.terminal) & (numbers == 0)
        extent = left - 0.5, left + columns - 0.5, top + rows - 0.5, top - 0.5
        paint = partial(ax.imshow, extent=extent, interpolation="nearest")
        image = paint(self._picture(np.where(is_blank, np.nan, numbers)), **colors)
        shades = np.select([is_blank, numbers == -np.inf], [1, 0], np.nan)
        paint(self._picture(shades), cmap="gray", vmin=0, vmax=1)
        ax.set(facecolor=_WALL_COLOR, xlabel="column", ylabel="row", autoscale_on=False)
        # An inset follows the height of the grid, which its square cells may have shrunk.
        ax.figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.035, 1)), label=name)
        name_ticks(ax.xaxis)
        name_ticks(ax.yaxis)

        brightness = image.to_rgba(numbers)[:, :3] @ [0.3, 0.59, 0.11]
        inks = np.where(is_blank | (brightness > 0.5) & np.isfinite(numbers), "black", "white")
        if max(self.shape) <= _MOST_NUMBERED:
            self._write(ax, np.where(is_blank, "", _as_text(numbers)), inks)
        if self.arrows is not None:
            self._point(ax, *self.arrows, inks)
        return ax

    def _picture(self, numbers: Float[np.ndarray, "S"]) -> Float[np.ndarray, "rows columns"]:
        picture = np.full(self.shape, np.nan)
        picture[tuple((self.cells - self.cells.min(axis=0)).T)] = numbers
        return picture

    def _write(self, ax: Axes, texts: _Texts, inks: _Texts) -> None:
        starts, ends = np.asarray(self.model.initial) == 1, np.asarray(self.model.terminal)
        notes = np.select([ends, starts], ["end", "start"], "")
        cell_points = 72 / ax.figure.dpi * min(np.divide(ax.bbox.size, self.shape[::-1]))
        style: dict[str, Any] = {"ha": "center", "va": "center", "size": min(9, cell_points / 4.6)}
        below = 0 if self.arrows is None else 0.36
        for (row, column), text, note, ink in zip(self.cells, texts, notes, inks, strict=True):
            if text:
                ax.text(column, row + below, text, color=ink, **style)
            if note:
                ax.text(column, row - 0.35 * bool(text), note, color=ink, style="italic", **style)

    def _point(
        self, ax: Axes, policy: Float[np.ndarray, "S A"], steps: Steps, inks: _Texts
    ) -> None:
        stride = -(-max(self.shape) // _MOST_ARROWS)
        offsets = self.cells - self.cells.min(axis=0)
        on_lattice = (offsets % stride == np.minimum(stride, self.shape) // 2).all(axis=1)
        is_likely = policy >= np.minimum(_LEAST_PROBABILITY, policy.max(axis=1, keepdims=True))
        states, actions = np.nonzero(is_likely & (policy > 0) & on_lattice[:, None])
        if not len(states):
            return
        length = stride * _ARROW_LENGTH * (1 if max(self.shape) <= _MOST_NUMBERED else 1.7)
        units = length * steps / np.maximum(np.linalg.norm(steps, axis=1, keepdims=True), 1)
        vectors = np.sqrt(policy[states, actions, None]) * units[actions]
        # The arrows of a cell share a tail, placed so that together they are centred.
        tails = self.cells[states] - policy[states] @ units / 2
        ax.quiver(
            *tails.T[::-1],
            *vectors.T[::-1],
            color=inks[states],
            angles="xy",
            scale_units="xy",
            scale=1,
            units="xy",
            width=length / 9,
            headwidth=3.5,
            headlength=3.5,
            headaxislength=3.2,
            minshaft=2.4,
            minlength=2,
        )


def _as_text(numbers: Float[np.ndarray, "S"]) -> list[str]:
    """With the same decimals throughout, enough for three digits of the largest."""
    largest = np.abs(numbers).max(where=np.isfinite(numbers), initial=0) or 1
    if not 1e-2 <= largest < 1e5:
        return [f"{number:.1e}" if number else "0" for number in numbers]
    decimals = int(np.clip(2 - np.floor(np.log10(largest)), 0, 3))
    return [f"{number:z.{decimals}f}" for number in numbers]
