"""Progress bars for eager calls that run long."""

from typing import Any

from tqdm import tqdm

_QUIET_SECONDS = 2.0


def progress_bar(description: str, total: int | None = None, unit: str = "step") -> Any:
    """A bar that appears only once the work has taken a while. TQDM_DISABLE=1 hides it."""
    return tqdm(total=total, desc=description, unit=unit, delay=_QUIET_SECONDS, leave=False)
