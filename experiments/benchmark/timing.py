"""Timing one call."""

import resource
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np


class Timing(NamedTuple):
    first: float
    warm: float
    """The median of the later calls."""
    answer: Any


def measure(call: Callable, seconds: float = 1.0, *, cold: bool = False) -> Timing:
    """Call once, then again for about `seconds`. A callable result is work left out of the time."""
    first, answer = _once(call)
    times = [first] if cold else []
    while not cold and sum(times) < seconds and len(times) + 1 < getattr(call, "calls", 2000):
        del answer
        elapsed, answer = _once(call)
        times.append(elapsed)
    return Timing(
        first, float(np.median(times)), np.asarray(answer() if callable(answer) else answer)
    )


def _once(call: Callable) -> tuple[float, Any]:
    start = time.perf_counter()
    answer = jax.block_until_ready(call())
    return time.perf_counter() - start, answer


def peak_megabytes() -> float:
    """The most memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e3
    )


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def disagreement(ours: np.ndarray, theirs: np.ndarray) -> float:
    return float(np.abs(ours - theirs).max() / np.abs(theirs).max())


def comparison(ours: Timing, theirs: Timing, agreement: float) -> str:
    """One cell of a survey."""
    remark = "" if disagreement(ours.answer, theirs.answer) < agreement else " DIFFERS"
    return f"{duration(ours.warm)}, {theirs.warm / ours.warm:.2f}×{remark}"
