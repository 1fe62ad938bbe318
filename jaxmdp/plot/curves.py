"""Families of curves: values along γ, and objectives along the steps of an optimiser."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxmdp._src.support.checks import check_shape, require
from jaxmdp._src.support.types import Input
from jaxmdp.plot.canvas import (
    GUIDE_COLOR,
    Axes,
    Names,
    axes,
    name_ticks,
    plain,
    read_finite,
    read_names,
    read_numbers,
    show_legend,
    spread,
)

_MOST_NAMED = 10
"""The colours of matplotlib's cycle, beyond which a legend would be ambiguous."""
_MOST_DRAWN = 50
_BREAKPOINT_GAP = 0.035
"""The share of the axis that the number on a breakpoint needs."""


def along_gamma(
    gammas: Input,
    values: Input,
    *,
    breakpoints: Input = (),
    labels: Names = None,
    ax: Axes | None = None,
) -> Axes:
    """Values against γ, with a line at each γ where the optimal policy changes.

    Args:
        gammas: (G,) discount factors, in any order.
        values: (G,), or (G, S) with a curve for each column, as `sweep` returns them.
        breakpoints: from `discount_path`. Those outside the range of `gammas` are left out.
        labels: a name for each curve. By default they are numbered as states. More than ten
            curves share one colour, and go unnamed.
        ax: the axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: a γ is outside [0, 1], or the shapes differ.
        TypeError: an argument is traced, or of the wrong kind.

    Example:
        >>> import jaxmdp as jm
        >>> jm.plot.along_gamma([0, 0.5, 0.75], [1, 2, 4]).get_xlabel()
        'discount γ'
    """
    gammas, table = read_finite(gammas, "gammas"), read_numbers(values, "values")
    if gammas.ndim != 1:
        raise ValueError(f"gammas must be a list of numbers, not of shape {gammas.shape}.")
    if table.ndim not in (1, 2) or len(table) != len(gammas):
        raise ValueError(
            f"values must have shape ({len(gammas)},) or ({len(gammas)}, S), with a row for each "
            f"gamma, not {table.shape}. From a sweep of policies, pick one policy or one state."
        )
    changes = np.sort(read_numbers(breakpoints, "breakpoints", may_be_empty=True).ravel())
    _check_discounts(gammas, "gammas")
    _check_discounts(changes, "breakpoints")
    order = np.argsort(gammas)
    curves = table.reshape(len(gammas), -1)[order].T
    names = read_names(labels, len(curves), "curve")
    if names is None and table.ndim == 2:
        names = [f"state {state}" for state in range(len(curves))]

    ax = axes(ax)
    _draw_family(ax, gammas[order], curves, names)
    _mark_breakpoints(ax, changes[(changes >= gammas.min()) & (changes <= gammas.max())])
    ax.set(xlabel="discount γ", ylabel="value")
    show_legend(ax)
    return ax


def optimization(
    history: Input, *, labels: Names = None, optimum: Input = None, ax: Axes | None = None
) -> Axes:
    """The objective at each step.

    Args:
        history: a result of `optimize_policy` or its `history`, with any batch axes before the
            steps; or a dict of those by name, in which each batch shares a colour.
        labels: a name for each run of a batch of up to ten.
        optimum: the best objective, drawn as a line.
        ax: the axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: there is nothing to draw, or the labels do not match the runs.
        TypeError: an argument is traced, or of the wrong kind.

    Example:
        >>> import jaxmdp as jm
        >>> jm.plot.optimization({"slow": [1, 2, 3], "fast": [1, 3, 4]}, optimum=4).get_ylabel()
        'objective'
    """
    if isinstance(history, Mapping):
        if labels is not None or not history:
            raise ValueError("A dict of histories needs one entry or more, and takes no labels.")
        groups = {name: _read_runs(runs, f"history[{name!r}]") for name, runs in history.items()}
    else:
        runs = _read_runs(history, "history")
        names = read_names(labels, len(runs), "run")
    if optimum is not None:
        optimum = read_finite(optimum, "optimum")
        check_shape(optimum, "optimum", (), hint="Divide each run by its own optimum, and pass 1.")

    ax = axes(ax)
    if isinstance(history, Mapping):
        for name, group in groups.items():
            _draw_group(ax, np.arange(group.shape[1]), group, plain(name))
    else:
        _draw_family(ax, np.arange(runs.shape[1]), runs, names)
    if optimum is not None:
        ax.axhline(float(optimum), color=GUIDE_COLOR, linestyle="--", linewidth=1, label="optimum")
    ax.set(xlabel="step", ylabel="objective")
    name_ticks(ax.xaxis)
    show_legend(ax)
    return ax


def _check_discounts(numbers: Float[np.ndarray, "N"], name: str) -> None:
    require(
        (numbers >= 0) & (numbers <= 1),
        lambda i: f"{name} holds {numbers[i]}, but gamma must be between 0 and 1.",
    )


def _read_runs(history: Input, name: str) -> Float[np.ndarray, "N T"]:
    runs = read_numbers(getattr(history, "history", history), name)
    if runs.ndim == 0:
        raise ValueError(f"{name} must hold the objective at each step, not a single number.")
    return runs.reshape(-1, runs.shape[-1])


def _draw_family(
    ax: Axes,
    x: Float[np.ndarray, "T"],
    curves: Float[np.ndarray, "N T"],
    names: list[Hashable] | None,
) -> None:
    """A few named curves in a colour each, and any others as one group."""
    if names is None or len(curves) > _MOST_NAMED:
        _draw_group(ax, x, curves, "")
        return
    for curve, name in zip(curves, names, strict=True):
        _draw_group(ax, x, curve[None], plain(name))


def _draw_group(
    ax: Axes, x: Float[np.ndarray, "T"], curves: Float[np.ndarray, "N T"], name: str
) -> None:
    """Curves in one colour, under one entry of the legend that owns up to what is not shown."""
    shown, is_finite = curves[spread(len(curves), _MOST_DRAWN)], np.isfinite(curves)
    notes = []
    if len(curves) > 1:
        sample = f"{len(shown)} of " * (len(shown) < len(curves))
        notes.append(f"{sample}{len(curves):,} curves")
    if failures := (~is_finite).any(axis=1).sum():
        notes.append(f"{failures:,} " * (len(curves) > 1) + "not finite")
    label = ", ".join(filter(None, [name, *notes]))

    style: dict[str, Any] = {
        "marker": "o" if len(x) == 1 else "",
        "linewidth": 1.6 if len(curves) == 1 else 0.8,
    }
    (first,) = ax.plot(x, shown[0], label=label or None, **style)
    if len(shown) > 1:
        ax.plot(x, shown[1:].T, color=first.get_color(), alpha=0.6, **style)
    if len(shown) < len(curves):
        finite = np.where(is_finite, curves, np.nan)
        lowest, highest = np.fmin.reduce(finite), np.fmax.reduce(finite)
        ax.fill_between(x, lowest, highest, color=first.get_color(), alpha=0.15, linewidth=0)


def _mark_breakpoints(ax: Axes, breakpoints: Float[np.ndarray, "B"]) -> None:
    gap, last_numbered = _BREAKPOINT_GAP * np.ptp(ax.get_xlim()), -np.inf
    for gamma in breakpoints:
        ax.axvline(
            gamma, color=GUIDE_COLOR, linestyle=":", linewidth=1, zorder=1, label="policy changes"
        )
        if gamma - last_numbered > gap:
            last_numbered = gamma
            ax.annotate(
                f"{gamma:.4g}" if gamma < 0.999 else f"{gamma:.7g}",
                (gamma, 1),
                xycoords=("data", "axes fraction"),
                xytext=(0, -4),
                textcoords="offset points",
                rotation=90,
                ha="center",
                va="top",
                size="small",
                color=GUIDE_COLOR,
                bbox={"color": ax.get_facecolor(), "pad": 2},
                zorder=1.5,  # Over its own line, and under the curves.
            )
