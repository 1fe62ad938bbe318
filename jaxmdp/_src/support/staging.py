"""Long eager work in short stages, between which Python shows progress and notices Ctrl-C."""

import math
import time
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import PyTree
from tqdm import tqdm

from jaxmdp._src.support.arrays import is_staged, is_traced

_QUIET_SECONDS = 2.0
_STAGE_SECONDS = 0.5
_FASTEST_GROWTH = 4


def progress_bar(
    description: str, total: int | None = None, unit: str = "step", *, at_once: bool = False
) -> Any:
    """A bar that appears only once the work has taken a while. TQDM_DISABLE=1 hides it."""
    delay = 0 if at_once else _QUIET_SECONDS
    return tqdm(total=total, desc=description, unit=unit, delay=delay, leave=False)


def is_eager(*arguments: PyTree) -> bool:
    """Whether a computation on `arguments` would run now, and so could run in stages."""
    return not is_traced(arguments) and not is_staged()


def in_stages[T](
    advance: Callable[[T, int, int], T],
    state: T,
    *,
    description: str,
    total: int | None = None,
    unit: str = "step",
    first: int = 1,
    most: int = 2**30,
    is_over: Callable[[T], Any] = lambda _: False,
    status: Callable[[T], str] = lambda _: "",
) -> T:
    """Repeat `state = advance(state, done, count)` until `total` steps are done or it `is_over`.

    `advance` takes `count` steps, which it should trace, so that one program serves every stage.
    The `first` count adapts to the clock, up to `most`. Several processes that share a mesh must
    take the same stages, so give them `most=first`. Work that ends in one stage pays for no bar.
    """
    end, adapts = math.inf if total is None else total, first < most
    count = int(min(first, most, end))
    state = advance(state, 0, count)
    if count == end or is_over(state):
        return state
    done = count
    with progress_bar(description, total, unit) as bar:
        while done < end and not is_over(jax.block_until_ready(state)):
            bar.set_postfix_str(status(state), refresh=False)
            bar.update(done - bar.n)
            count, began = int(min(count, most, end - done)), time.perf_counter()
            state = jax.block_until_ready(advance(state, done, count))
            done += count
            count = _next_count(count, time.perf_counter() - began) if adapts else count
    return state


def _next_count(count: int, seconds: float) -> int:
    """By the clock, since a step's cost depends on how fast the chain mixes, not only its size."""
    growth = _STAGE_SECONDS / max(seconds, _STAGE_SECONDS / _FASTEST_GROWTH)
    return max(1, int(count * growth))
