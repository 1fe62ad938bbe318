"""What a program is being compiled for, and compiling its rare branches only when they are taken.

XLA compiles every branch of a program, and most of a solver is for cases that seldom arise. So on
a CPU such a branch calls back to Python, which compiles it at its first use.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jaxlib import xla_client
from jaxtyping import PyTree

_depths: dict[Any, int] = {}


@dataclass(frozen=True)
class Platform:
    on_cpu: bool = True
    may_call_host: bool = False
    """Whether the program is for a CPU alone, and will run in this process."""
    may_defer: bool = False
    depth: int = 0
    """How many callbacks the program runs inside."""

    @classmethod
    def of(cls, context: Any, *, on_cpu: bool) -> "Platform":
        """From the context of a lowering rule."""
        module = context.module_context
        # A program for several platforms passes the index of the one in use as a dimension.
        is_local = on_cpu and not context.dim_var_values
        is_local &= not module.lowering_parameters.for_export
        # JAX's persistent cache stores no program that has a callback.
        is_stored = bool(jax.config.jax_compilation_cache_dir)
        may_defer = (
            is_local and not is_stored and getattr(module.axis_context, "num_devices", 0) == 1
        )
        return cls(on_cpu, is_local, may_defer, _depths.get(module.backend, 0))

    def deferred[T](self, function: Callable[..., T], like: T, *arguments: PyTree) -> T:
        """`function(*arguments, platform)`, if possible not even traced until it has to run."""
        if not self.may_defer:
            return function(*arguments, self)
        leaves, structure = jax.tree.flatten(arguments)
        inner = replace(self, depth=self.depth + 1)
        return on_host(partial(_run, function, structure, inner), like, *leaves)


def on_host[T](function: Callable[..., PyTree], like: T, *arguments: PyTree) -> T:
    """Call `function` from inside a program, on NumPy views that last only until it returns."""

    def callback(_: Any, outputs: PyTree, *buffers: PyTree) -> None:
        results = jax.tree.leaves(function(*jax.tree.map(np.asarray, buffers)))
        for output, result in zip(jax.tree.leaves(outputs), results, strict=True):
            np.asarray(output)[...] = result

    types = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), like)
    return buffer_callback(callback, types, vmap_method="sequential")(*arguments)


def _run(function: Callable[..., PyTree], structure: Any, platform: Platform, *leaves: Any) -> list:
    # The thread may be the caller's, with its settings. NaN is a signal here.
    with (
        jax.enable_x64(),
        jax.disable_jit(False),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.set_mesh(None),
    ):
        return _compiled(function, structure, platform)(*leaves)


@cache
def _compiled(function: Callable[..., PyTree], structure: Any, platform: Platform) -> Callable:
    def of_leaves(*leaves: Any) -> list:
        return jax.tree.leaves(function(*structure.unflatten(leaves), platform))

    device = _own_device(platform.depth)
    return jax.jit(of_leaves, out_shardings=jax.sharding.make_single_device_sharding(device))


@cache
def _own_device(depth: int) -> Any:
    """A CPU with threads of its own. Those of the caller's may all be waiting for the callback."""
    client: Any = xla_client.make_cpu_client(asynchronous=False)
    _depths[client] = depth
    return client.devices()[0]
