"""What every picture shares: its axes, concrete numbers, and labels shown as they were written."""

from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float, Int

from jaxmdp._src.support.arrays import as_floats, is_traced
from jaxmdp._src.support.checks import check_entries
from jaxmdp._src.support.extras import need
from jaxmdp._src.support.types import Input

if TYPE_CHECKING:
    from matplotlib.axes import Axes as Axes
else:
    Axes = Any

type Names = Iterable[Hashable] | None

GUIDE_COLOR = "0.3"
"""For what is not data: bounds, breakpoints and the optimum."""

_MOST_TICKS = 20
_TICK_CHARACTERS = 60
"""How much text fits side by side under one picture."""
_ZERO_WIDTH_SPACE = "\u200b"


def matplotlib(module: str) -> Any:
    return need(f"matplotlib.{module}", "plot")


def axes(ax: Axes | None, size: tuple[float, float] = (6.4, 4.0)) -> Axes:
    """`ax`, or new axes. Call it after the checks, so that bad input leaves no empty figure."""
    if ax is None:
        return matplotlib("pyplot").subplots(figsize=size, layout="constrained")[1]
    if not isinstance(ax, matplotlib("axes").Axes):
        raise TypeError(f"ax must be one matplotlib Axes, not {type(ax).__name__}.")
    return ax


def check_concrete(data: Any, name: str) -> None:
    if is_traced(data):
        raise TypeError(f"{name} is traced. Return it from jit, vmap or grad, and plot it outside.")


def read_numbers(data: Input, name: str, *, may_be_empty: bool = False) -> Float[np.ndarray, "..."]:
    check_concrete(data, name)
    if hasattr(data, "_fields"):
        fields = [name] if name in data._fields else data._fields
        raise TypeError(
            f"{name} must be an array, not a whole {type(data).__name__}. "
            f"Pass its .{' or .'.join(fields)}."
        )
    numbers = as_floats(data, name)
    if not (numbers.size or may_be_empty):
        raise ValueError(f"{name} is empty, so there is nothing to draw.")
    return numbers


def read_finite(data: Input, name: str, *, or_minus_inf: bool = False) -> Float[np.ndarray, "..."]:
    """−inf is the value of a state that cannot avoid a dead end."""
    numbers = read_numbers(data, name)
    rule = "finite to be drawn. If a transformed call returned it, repeat that eagerly to see why"
    check_entries(numbers, name, np.isfinite(numbers) | (numbers == -np.inf) & or_minus_inf, rule)
    return numbers


def read_names(labels: Names, count: int, what: str) -> list[Hashable] | None:
    if labels is None:
        return None
    names: list[Hashable] = [labels] if isinstance(labels, str) else list(labels)
    if len(names) != count:
        raise ValueError(f"labels must hold {count} names, one for each {what}, not {len(names)}.")
    return names


def plain(label: Hashable) -> str:
    """`label` as text that matplotlib neither reads as mathematics nor leaves out of a legend."""
    text = str(label)
    if need("matplotlib", "plot").rcParams["text.parse_math"]:
        text = text.replace("$", r"\$")
    return _ZERO_WIDTH_SPACE + text if text.startswith("_") else text


def spread(count: int, most: int) -> Int[np.ndarray, "N"]:
    """At most `most` indices below `count`, a constant stride apart."""
    return np.arange(0, count, -(-count // most))


def show_legend(ax: Axes) -> None:
    """Gathers the entries of earlier calls too, and lists each label once, with the guides last."""
    pairs = zip(*ax.get_legend_handles_labels(), strict=True)
    if entries := {label: handle for handle, label in sorted(pairs, key=_is_guide)}:
        ax.legend(entries.values(), entries.keys(), fontsize="small", loc="best")


def _is_guide(entry: tuple[Any, str]) -> bool:
    return hasattr(entry[0], "get_color") and entry[0].get_color() is GUIDE_COLOR


def name_ticks(axis: Any, names: Sequence[Hashable] | None = None) -> None:
    """Ticks at whole numbers, which show `names` if there are any."""
    if names is None:
        locator = matplotlib("ticker").MaxNLocator
        axis.set_major_locator(locator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
        return
    shown = spread(len(names), _MOST_TICKS)
    texts = [plain(names[index]) for index in shown]
    is_crowded = axis.axis_name == "x" and len(texts) * max(map(len, texts)) > _TICK_CHARACTERS
    slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
    axis.set_ticks(shown, texts, **slant)
