"""Families of curves: values along γ, and objectives along the steps of an optimiser."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxmdp._src.support.arrays import default_float
from jaxmdp._src.support.checks import check_shape, check_unit_interval, require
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
_LEAST_EXCESS = 1e-4
"""A run that is above its optimum by this share of it cannot be so by rounding."""
_BREAKPOINT_GAP = 0.035
"""The share of the axis that the number on a breakpoint needs."""


def along_gamma(
    gammas: Input,
    values: Input,
    *,
    breakpoints: Input = (),
    labels: Names = None,
    band: float | None = None,
    effective_horizon: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Values against γ, with a line at each γ where the optimal policy changes.

    Args:
        gammas: (G,) discount factors, in any order.
        values: (G,), or (G, S) with a curve for each column, as `sweep` returns them.
        breakpoints: from `discount_path`. Those outside the range of `gammas` are left out.
        labels: a name for each curve. By default they are numbered as states. More than ten
            curves share one colour, and go unnamed.
        band: draw the median of the curves instead, in a band that holds this share of them.
            `labels` is then one name.
        effective_horizon: put 1 / (1 − γ) on a logarithmic axis, which spreads out γ near 1.
        ax: the axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: a γ is outside [0, 1], or is 1 with `effective_horizon`, or the shapes differ.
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
    check_unit_interval(gammas, "gammas")
    check_unit_interval(changes, "breakpoints")
    order = np.argsort(gammas)
    curves = table.reshape(len(gammas), -1)[order].T
    names = read_names(labels, len(curves) if _read_band(band) is None else 1, "curve")
    if effective_horizon and gammas.max() == 1:
        raise ValueError("At gamma = 1 the effective horizon is infinite. Leave that gamma out.")
    if names is None and table.ndim == 2 and band is None:
        names = [f"state {state}" for state in range(len(curves))]

    ax = axes(ax)
    changes = changes[(changes >= gammas.min()) & (changes <= gammas.max())]
    x, marks = (1 / (1 - each) if effective_horizon else each for each in (gammas[order], changes))
    if effective_horizon:
        ax.set_xscale("log")
    _draw_family(ax, x, curves, names, band)
    _mark_breakpoints(ax, changes, marks)
    xlabel = "effective horizon 1 / (1 − γ)" if effective_horizon else "discount γ"
    ax.set(xlabel=xlabel, ylabel="value")
    show_legend(ax)
    return ax


def optimization(
    history: Input,
    *,
    labels: Names = None,
    optimum: Input = None,
    gap: bool = False,
    band: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The objective at each step.

    Args:
        history: a result of `optimize_policy` or its `history`, with any batch axes before the
            steps; or a dict of those by name, in which each batch shares a colour.
        labels: a name for each run of a batch of up to ten.
        optimum: the best objective, drawn as a line. With `gap`, each run may have its own: an
            array shaped like the batch, or a dict of those with the keys of `history`.
        gap: draw `optimum` − objective on a logarithmic axis. A gap within the rounding of the
            objective is drawn at that rounding.
        band: draw the median of each batch instead, in a band that holds this share of its runs.
            `labels` is then one name.
        ax: the axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: there is nothing to draw, the labels or the optima do not match the runs, or a
            run is above its optimum by more than rounding.
        TypeError: an argument is traced, or of the wrong kind.

    Example:
        >>> import jaxmdp as jm
        >>> jm.plot.optimization({"slow": [1, 2, 3], "fast": [1, 3, 4]}, optimum=4).get_ylabel()
        'objective'
    """
    _read_band(band)
    if gap and optimum is None:
        raise ValueError("A gap is measured from the optimum, so pass optimum too.")

    def read(runs: Input, name: str, best: Input) -> Float[np.ndarray, "N T"]:
        runs = getattr(runs, "history", runs)
        curves = read_numbers(runs, name)
        if curves.ndim == 0:
            raise ValueError(f"{name} must hold the objective at each step, not a single number.")
        if gap:
            curves = _gaps(curves, best, name, max(map(_rounding, (runs, best))))
        return curves.reshape(-1, curves.shape[-1])

    groups: list[tuple[np.ndarray, list[Hashable] | None]]
    if isinstance(history, Mapping):
        if labels is not None or not history:
            raise ValueError("A dict of histories needs one entry or more, and takes no labels.")
        optima = optimum if isinstance(optimum, Mapping) else dict.fromkeys(history, optimum)
        if missing := [name for name in history if name not in optima]:
            raise ValueError(f"optimum has no entry for {missing[0]!r}.")
        groups = [(read(history[key], f"history[{key!r}]", optima[key]), [key]) for key in history]
    else:
        runs = read(history, "history", optimum)
        groups = [(runs, read_names(labels, len(runs) if band is None else 1, "run"))]
    if optimum is not None and not gap:
        optimum = read_finite(optimum, "optimum")
        check_shape(optimum, "optimum", (), hint="For an optimum of each run, pass gap=True.")

    ax = axes(ax)
    if gap:
        ax.set_yscale("log")
    for runs, names in groups:
        _draw_family(ax, np.arange(runs.shape[1]), runs, names, band)
    if optimum is not None and not gap:
        ax.axhline(float(optimum), color=GUIDE_COLOR, linestyle="--", linewidth=1, label="optimum")
    ax.set(xlabel="step", ylabel="gap to the optimum" if gap else "objective")
    name_ticks(ax.xaxis)
    show_legend(ax)
    return ax


def _read_band(band: float | None) -> float | None:
    if band is not None and (isinstance(band, bool) or not 0 < band <= 1):
        raise ValueError(f"band is a share of the curves, such as 0.8, not {band}.")
    return band


def _rounding(data: Input) -> float:
    """The relative rounding of numbers that were computed in JAX's float, or are held in less."""
    dtype = np.asarray(data).dtype
    return float(max(np.finfo(kind).eps for kind in (dtype, default_float()) if kind.kind == "f"))


def _gaps(
    runs: Float[np.ndarray, "*B T"], optimum: Input, name: str, rounding: float
) -> Float[np.ndarray, "*B T"]:
    best = read_finite(optimum, "optimum")
    check_shape(best, f"The optimum of {name}", (), runs.shape[:-1])
    gaps = best[..., None] - runs
    scale = np.maximum(abs(best), np.where(np.isfinite(runs), abs(runs), 0)[..., 0])[..., None]
    require(
        ~(gaps < -_LEAST_EXCESS * scale),
        lambda *i: f"{name}{list(i)} is {runs[i]:.7g}, which is {-gaps[i]:.2g} above its optimum.",
    )
    return np.maximum(gaps, rounding * np.where(best[..., None] == 0, scale, abs(best[..., None])))


def _draw_family(
    ax: Axes,
    x: Float[np.ndarray, "T"],
    curves: Float[np.ndarray, "N T"],
    names: list[Hashable] | None,
    band: float | None,
) -> None:
    """A few named curves in a colour each, and any others as one group, which one name may name."""
    title = plain(names[0]) if names and len(names) == 1 else ""
    if band is not None and len(curves) > 1:
        _draw_band(ax, x, curves, title, band)
    elif names is None or not 1 < len(names) <= _MOST_NAMED:
        _draw_group(ax, x, curves, title)
    else:
        for curve, name in zip(curves, names, strict=True):
            _draw_group(ax, x, curve[None], plain(name))


def _draw_band(
    ax: Axes, x: Float[np.ndarray, "T"], curves: Float[np.ndarray, "N T"], name: str, band: float
) -> None:
    """The median and the central quantiles of the curves that are finite throughout."""
    kept = curves[np.isfinite(curves).all(axis=1)]
    notes = [name, f"median and {100 * band:g}% of {len(kept):,}"]
    notes += [f"{len(curves) - len(kept):,} not finite"] * (len(kept) < len(curves))
    levels = 0.5 - band / 2, 0.5, 0.5 + band / 2
    low, median, high = np.quantile(kept if len(kept) else np.nan * curves, levels, axis=0)
    label, marker = ", ".join(filter(None, notes)), "o" if len(x) == 1 else ""
    (line,) = ax.plot(x, median, label=label, linewidth=1.6, marker=marker)
    ax.fill_between(x, low, high, color=line.get_color(), alpha=0.2, linewidth=0)


def _draw_group(
    ax: Axes, x: Float[np.ndarray, "T"], curves: Float[np.ndarray, "N T"], name: str
) -> None:
    """Curves in one colour, under one entry of the legend, which says what is left out."""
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


def _mark_breakpoints(
    ax: Axes, breakpoints: Float[np.ndarray, "B"], places: Float[np.ndarray, "B"]
) -> None:
    scaled = ax.xaxis.get_transform().transform
    gap, last_numbered = _BREAKPOINT_GAP * np.ptp(scaled(np.array(ax.get_xlim()))), -np.inf
    for gamma, x, position in zip(breakpoints, places, scaled(places), strict=True):
        ax.axvline(
            x, color=GUIDE_COLOR, linestyle=":", linewidth=1, zorder=1, label="policy changes"
        )
        if position - last_numbered > gap:
            last_numbered = position
            ax.annotate(
                f"{gamma:.4g}" if gamma < 0.999 else f"{gamma:.7g}",
                (x, 1),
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
