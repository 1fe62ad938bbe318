"""Progress bars for eager calls that run long."""

from typing import Any

from tqdm import tqdm

_QUIET_SECONDS = 2.0


def progress_bar(
    description: str, total: int | None = None, unit: str = "step", *, at_once: bool = False
) -> Any:
    """A bar that appears only once the work has taken a while. TQDM_DISABLE=1 hides it."""
    delay = 0 if at_once else _QUIET_SECONDS
    return tqdm(total=total, desc=description, unit=unit, delay=delay, leave=False)
