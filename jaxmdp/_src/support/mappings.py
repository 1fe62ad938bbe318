"""Keeping a long-lived process under Linux's limit on memory mappings.

XLA maps each compiled CPU kernel separately, and a solver has hundreds of them. JAX keeps them
all, so a loop over a few hundred sizes of model would end in a crash inside the compiler.
"""

import time
from dataclasses import dataclass
from pathlib import Path

import jax

_SPARE = 12_000
"""The mappings to keep free: those of about twenty large programs."""
_WORTH_CLEARING = 3_000
_PERIOD_SECONDS = 4
"""Counting can take a tenth of a second, and one program can hold many routines."""


def count_mappings() -> int:
    return Path("/proc/self/maps").read_bytes().count(b"\n")


@dataclass
class MappingWatch:
    limit_file: Path = Path("/proc/sys/vm/max_map_count")
    next_check: float = 0.0
    immovable: int = 0
    """The mappings that the last clearing left. Other libraries hold those, so it cannot help."""

    def make_room(self) -> None:
        """Drop JAX's compiled programs if there are almost too many. They recompile on demand."""
        if time.monotonic() < self.next_check or not self.limit_file.exists():
            return
        self.next_check = time.monotonic() + _PERIOD_SECONDS
        count, limit = count_mappings(), int(self.limit_file.read_text())
        self.immovable = min(self.immovable, count)
        if count > limit - _SPARE and count > self.immovable + _WORTH_CLEARING:
            jax.clear_caches()
            self.immovable = count_mappings()


watch = MappingWatch()
