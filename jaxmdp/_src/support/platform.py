"""What a program is being compiled for, and the parts of it that a CPU runs as separate programs.

XLA compiles every branch of a program, and most of a solver is for cases that seldom arise. It also
runs a batch of small problems on one core. So such a branch or batch calls back to Python, which
compiles it at its first use, and shares the batch out among threads.
"""

import os
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from threading import Event
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jaxlib import xla_client
from jaxtyping import PyTree

from jaxmdp._src.support.batch import Batch, even_parts

_separate: dict[Any, Platform] = {}
"""The platform of each client that runs separate programs."""


@dataclass(frozen=True)
class Platform:
    on_cpu: bool = True
    may_call_host: bool = False
    """Whether the program is for a CPU alone, and will run in this process."""
    may_defer: bool = False
    cores: int = 1
    """Those that a batch may be shared out among."""
    depth: int = 0
    """How many callbacks the program runs inside."""

    @classmethod
    def of(cls, context: Any, *, on_cpu: bool) -> Platform:
        """From the context of a lowering rule."""
        module = context.module_context
        if module.backend in _separate:
            return _separate[module.backend]
        # A program for several platforms passes the index of the one in use as a dimension.
        is_local = on_cpu and not context.dim_var_values
        is_local &= not module.lowering_parameters.for_export
        # JAX's persistent cache stores no program that has a callback.
        is_whole = bool(jax.config.jax_compilation_cache_dir)
        is_whole |= "in_one_piece" in module.module.operation.attributes["sym_name"].value
        if not is_local or is_whole or getattr(module.axis_context, "num_devices", 0) != 1:
            return cls(on_cpu, is_local)
        return cls(True, True, True, os.process_cpu_count() or 1)

    def deferred[T](self, function: Callable[..., T], like: T, *arguments: PyTree) -> T:
        """`function(*arguments, platform)`, if possible not even traced until it has to run."""
        if not self.may_defer:
            return function(*arguments, self)
        inner, (leaves, structure) = (
            replace(self, depth=self.depth + 1),
            jax.tree.flatten(arguments),
        )
        return on_host(partial(_run, function, inner, structure), like, *leaves)

    def shared_out[T](
        self,
        routine: Callable[[Batch, Platform], T],
        like: T,
        batch: Batch,
        axes: Collection[int],
        fewest: int,
        most: int | None = None,
    ) -> T:
        """`routine(batch, platform)`, with the cores taking pieces of one of the `axes`.

        A piece has about `fewest` to `most` members. `like` has the shapes of one member's results.
        """
        axis = max(axes, key=batch.sizes.__getitem__, default=0)
        pieces = min(self.cores, len(batch) // max(fewest, 1))
        if most is not None and pieces and self.may_defer:
            pieces *= -(-len(batch) // (most * pieces))
        if not axes or min(pieces, batch.sizes[axis]) < 2:
            return routine(batch, self)
        whole = batch.sizes[axis]
        count, width = even_parts(whole, -(-whole // pieces))
        piece = replace(batch, sizes=(*batch.sizes[:axis], width, *batch.sizes[axis + 1 :]))
        inner, has_run = replace(self, cores=1, depth=self.depth + 1), Event()
        run = partial(_run, routine, inner, jax.tree.structure((piece,)))

        def fill(outputs: list[np.ndarray], leaves: list[np.ndarray], index: int) -> None:
            # The last piece overlaps the one before, rather than compile again for a shorter one.
            first = min(index * width, whole - width)
            part = (slice(None),) * axis + (slice(first, first + width),)
            results = run(*(leaf[part] if leaf.shape[axis] > 1 else leaf for leaf in leaves))
            _copy(results, [output[part] for output in outputs])

        def fill_all(outputs: list[np.ndarray], leaves: list[np.ndarray]) -> None:
            # The first piece ever goes alone, or every thread would compile the program.
            if is_new := not has_run.is_set():
                fill(outputs, leaves, 0)
                has_run.set()
            list(_threads(self.cores).map(partial(fill, outputs, leaves), range(is_new, count)))

        return _call_back(fill_all, batch.types_of(like), jax.tree.leaves(batch))


def whole_program(function: Callable[[], Any]) -> str:
    """The text of a program, with none of its parts left to run separately."""

    def in_one_piece() -> Any:
        return function()

    return jax.jit(in_one_piece).lower().as_text(debug_info=True)


def on_host[T](function: Callable[..., PyTree], like: T, *arrays: Any) -> T:
    """Call `function` from inside a program, on NumPy views that last only until it returns."""
    return _call_back(lambda outputs, views: _copy(function(*views), outputs), like, list(arrays))


def _call_back[T](fill: Callable[[list, list], None], like: T, leaves: list) -> T:
    def callback(_: Any, outputs: list, *buffers: Any) -> None:
        fill(list(map(np.asarray, outputs)), list(map(np.asarray, buffers)))

    types = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(like)]
    results = buffer_callback(callback, types, vmap_method="sequential")(*leaves)
    return jax.tree.unflatten(jax.tree.structure(like), results)


def _copy(results: PyTree, outputs: list[np.ndarray]) -> None:
    for output, result in zip(outputs, jax.tree.leaves(results), strict=True):
        output[...] = result


def _run(function: Callable[..., PyTree], platform: Platform, structure: Any, *leaves: Any) -> list:
    # The thread may be the caller's, with its settings. NaN is a signal here.
    with (
        jax.enable_x64(),
        jax.disable_jit(False),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.set_mesh(None),
    ):
        return _jitted(function, platform, structure)(*leaves)


@lru_cache(maxsize=256)
def _jitted(function: Callable[..., PyTree], platform: Platform, structure: Any) -> Callable:
    def separately(*leaves: Any) -> list:
        return jax.tree.leaves(function(*structure.unflatten(leaves), platform))

    device = _own_device(platform)
    return jax.jit(separately, out_shardings=jax.sharding.make_single_device_sharding(device))


@cache
def _own_device(platform: Platform) -> Any:
    """A CPU with threads of its own. Those of the caller's may all be waiting for the callback."""
    # It gets a thread for each device. Every piece of a batch may hold one while LAPACK waits for
    # others, so there must be more of them than pieces.
    threads = 1 if platform.cores > 1 else 2 * (os.process_cpu_count() or 1) + 1
    client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=threads)
    _separate[client] = platform
    return client.devices()[0]


@cache
def _threads(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, thread_name_prefix="jaxmdp")
