"""How close an answer is: the convergence of an iteration, and the error of sampling."""

from typing import Any

import numpy as np

from jaxmdp._src.evaluate.evaluation import Evaluation
from jaxmdp._src.model import read_gamma
from jaxmdp._src.sampling.monte_carlo import Estimate
from jaxmdp._src.support.checks import check_shape
from jaxmdp._src.support.types import Input
from jaxmdp.plot.canvas import (
    GUIDE_COLOR,
    Axes,
    Names,
    axes,
    check_concrete,
    name_ticks,
    plain,
    read_finite,
    read_names,
    read_numbers,
    show_legend,
    spread,
)

_MOST_MARKED = 40
_MOST_STATES = 50


def convergence(
    evaluation: Evaluation, gamma: Input = None, *, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """The largest change at each step of `evaluate(..., history=n)`, and its final error bound.

    A change of exactly 0 has no place on the logarithmic axis, and is left out.

    Args:
        evaluation: a result of `evaluate` that has a history.
        gamma: adds a dashed line for the bound on plain backups: each change is at most γ times
            the last.
        label: the name of the curve.
        ax: the axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: the evaluation has no history, or is a batch.
        TypeError: an argument is traced, or of the wrong kind.

    Example:
        >>> import jaxmdp as jm
        >>> run = jm.evaluate(jm.MRP([[1.0]], [1]), 0.5, method="iterative", history=20)
        >>> jm.plot.convergence(run, 0.5).get_yscale()
        'log'
    """
    _check_result(evaluation, Evaluation, "evaluate")
    if not evaluation.history.size:
        raise ValueError("This evaluation has no history. Pass history=n to jaxmdp.evaluate.")
    changes = read_numbers(evaluation.history, "history")[: int(evaluation.steps)]
    if not (changes > 0).any():
        raise ValueError("No step of this evaluation changed a value, so there is nothing to draw.")
    if gamma is not None:
        check_concrete(gamma, "gamma")
        gamma = float(read_gamma(gamma).given)
    name = label or ("change" if gamma is None else f"γ = {gamma:g}")
    if len(changes) < evaluation.steps:
        name += f", first {len(changes):,} of {int(evaluation.steps):,} steps"

    ax = axes(ax)
    steps = np.arange(1, len(changes) + 1)
    marker = "." if len(steps) <= _MOST_MARKED else ""
    (line,) = ax.plot(steps, np.where(changes > 0, changes, np.nan), marker=marker)
    line.set_label(plain(name))
    ax.set_yscale("log", nonpositive="mask")
    if gamma is not None:
        bound = changes[0] * gamma ** (steps - 1.0)
        ax.plot(
            steps, bound, "--", color=GUIDE_COLOR, linewidth=1, label="bound: shrinks by γ a step"
        )
    if 0 < evaluation.error_bound < np.inf:
        end = int(evaluation.steps), float(evaluation.error_bound)
        ax.plot(*end, "x", color=line.get_color())
        # The marks of several runs differ in colour, so their one entry has none of them.
        ax.plot([], [], "x", color=GUIDE_COLOR, label="error bound at the end")
    ax.set(xlabel="step", ylabel="largest change in a value")
    name_ticks(ax.xaxis)
    show_legend(ax)
    return ax


def estimates(
    estimate: Estimate, exact: Input = None, *, labels: Names = None, ax: Axes | None = None
) -> Axes:
    """The result of `monte_carlo`, with bars of two standard errors, beside the `exact` values.

    The bars show the noise of sampling alone, so the bias of a short horizon appears as a miss.

    Args:
        estimate: a result of `monte_carlo`. A value of −inf is left out.
        exact: (S,) values to compare it with.
        labels: a name for each state.
        ax: the axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: the estimate is a batch or NaN, or the shapes differ.
        TypeError: an argument is traced, or of the wrong kind.

    Example:
        >>> import jaxmdp as jm
        >>> import jax
        >>> sampled = jm.monte_carlo(jax.random.key(0), jm.MRP([[1.0]], [1]), 0.5, episodes=10)
        >>> jm.plot.estimates(sampled, [2]).get_ylabel()
        'value'
    """
    _check_result(estimate, Estimate, "monte_carlo")
    means, errors = (
        read_finite(estimate.values, "values", or_minus_inf=True),
        np.asarray(estimate.std_errors),
    )
    names = read_names(labels, len(means), "state")
    if exact is not None:
        exact = read_finite(exact, "exact", or_minus_inf=True)
        check_shape(exact, "exact", means.shape)

    ax = axes(ax)
    states = spread(len(means), _MOST_STATES)
    has_errors = np.isfinite(errors).all()
    ax.errorbar(
        states,
        means[states],
        2 * errors[states] if has_errors else None,
        fmt="o",
        markersize=3,
        capsize=3,
        label="Monte Carlo" + (" ± 2 standard errors" if has_errors else ", error unknown"),
    )
    if exact is not None:
        width = min(18, 300 / len(states))
        ax.plot(states, exact[states], "_", color="black", markersize=width, label="exact")
    sample = f" ({len(states)} of {len(means):,} shown)" * (len(states) < len(means))
    ax.set(xlabel=f"state{sample}", ylabel="value")
    name_ticks(ax.xaxis, names)
    show_legend(ax)
    return ax


def _check_result(result: Any, kind: type[Evaluation | Estimate], source: str) -> None:
    if not isinstance(result, kind):
        raise TypeError(f"This draws the result of jaxmdp.{source}, not {type(result).__name__}.")
    check_concrete(result, "The result")
    if result.values.ndim != 1:
        raise ValueError(
            "This result is a batch. Pick a member with jax.tree.map(lambda x: x[i], result)."
        )
