"""Keeping a long-lived process under Linux's limit on memory mappings.

XLA maps each compiled CPU kernel separately, and a solver has hundreds of them. JAX keeps them
all, so a loop over a few hundred sizes of model would end in a crash inside the compiler.
"""

import time
from functools import lru_cache
from pathlib import Path

import jax

_LIMIT = Path("/proc/sys/vm/max_map_count")
_SPARE = 12_000
"""The mappings to keep free: those of about twenty large programs."""
_PERIOD_SECONDS = 4


def make_room_to_compile() -> None:
    """Drop JAX's compiled programs if there are almost too many. They compile again on demand."""
    if _LIMIT.exists():
        _check_once_in(time.monotonic() // _PERIOD_SECONDS)


@lru_cache(maxsize=1)
def _check_once_in(period: float) -> None:
    """Counting can take a tenth of a second, and one program can hold many routines."""
    if Path("/proc/self/maps").read_bytes().count(b"\n") > int(_LIMIT.read_text()) - _SPARE:
        jax.clear_caches()
