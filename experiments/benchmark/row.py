"""What is timed. A builder takes a `Draw`, and yields rows that run in one fresh process."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import jax
import numpy as np


@dataclass
class Draw:
    """The sizes and random numbers of the draw numbered `index`, out of `count`."""

    seed: int
    index: int
    count: int
    is_quick: bool
    varies_sizes: bool
    name: str = ""
    """The row's name, so that each row has its own numbers, whichever others run."""

    def __post_init__(self):
        self.random = np.random.default_rng([self.seed, self.index, zlib.crc32(self.name.encode())])

    def size(self, nominal: int) -> int:
        """From half to twice `nominal`. Each draw has its own part of that range."""
        if self.is_quick:
            return min(nominal, 4 + round(nominal**0.5))
        position = (self.index + self.random.random()) / self.count if self.varies_sizes else 0.5
        return round(nominal * 4**position / 2)


@dataclass
class Peer:
    """Another way to the same answer."""

    prepare: Callable[[], Callable]
    """Builds and compiles, off the clock, and returns the call to time."""
    stride: int = 1
    """A slow peer solves only every `stride`-th member of a batch, and its time is scaled up."""


@dataclass
class Row:
    """Our call and its peers. A call may return a function, which is read off the clock."""

    size: str
    ours: Callable
    peers: dict[str, Peer] = field(default_factory=dict)
    rtol: float = 2e-6
    """The difference allowed in each entry of the answer, relative to that entry."""
    floor: float = 0.0
    """A further difference, relative to the largest entry, for answers whose terms cancel."""
    is_cold: bool = False
    """Whether only the first call is timed, with each peer in a fresh process too."""
    work: Callable[[], tuple[float, str]] | None = None
    """Counts the operations ("FLOP") or bytes ("B") of one call, for a rate."""
    step: str = ""
    """Tells apart the rows of one builder."""
    column: str = ""
    """Rows that give this become the cells of one line."""


def jitted(function, *arguments) -> Callable:
    """A call that compiles when it is first made."""
    return partial(jax.jit(function), *jax.device_put(arguments))


def compiled(function, *arguments, stride: int = 1) -> Peer:
    """A peer in JAX."""

    def prepare():
        placed = jax.device_put(arguments)
        return partial(jax.jit(function).lower(*placed).compile(), *placed)

    return Peer(prepare, stride)


def ready(function, *arguments, **options) -> Peer:
    """A peer that needs no preparation."""
    return Peer(lambda: partial(function, *arguments, **options))


def cpu_stride(members: int, kept: int) -> int:
    """Keeps about `kept` members on a CPU. An accelerator needs the whole batch to be fast."""
    return max(1, members // kept) if jax.default_backend() == "cpu" else 1
