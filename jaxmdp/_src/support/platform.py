"""What a program is being compiled for, and compiling its rare branches only when they are taken.

XLA compiles every branch of a program, and most of a solver is for cases that seldom arise. So on
a CPU such a branch calls back to Python, which compiles it at its first use.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jaxlib import xla_client
from jaxtyping import PyTree


@jax.tree_util.register_static
@dataclass(frozen=True)
class Platform:
    on_cpu: bool = True
    may_call_host: bool = False
    """Whether the program is for a CPU alone, and will run in this process."""
    may_defer: bool = False

    @classmethod
    def of(cls, module: Any, *, on_cpu: bool) -> "Platform":
        """From the context of the MLIR module that JAX is lowering."""
        is_local = on_cpu and len(module.platforms) == 1
        is_local &= not module.lowering_parameters.for_export
        # JAX's persistent cache stores no program that has a callback.
        is_stored = bool(jax.config.jax_compilation_cache_dir)
        may_defer = (
            is_local and not is_stored and getattr(module.axis_context, "num_devices", 0) == 1
        )
        return cls(on_cpu, is_local, may_defer and module.backend is not _own_device().client)


DEFERRED = Platform(may_call_host=True)
"""That of a deferred branch."""


def on_host[T](function: Callable[..., PyTree], like: T, *arguments: PyTree) -> T:
    """Call `function` from inside a program, on NumPy views that last only until it returns."""

    def callback(_: Any, outputs: PyTree, *buffers: PyTree) -> None:
        results = jax.tree.leaves(function(*jax.tree.map(np.asarray, buffers)))
        for output, result in zip(jax.tree.leaves(outputs), results, strict=True):
            np.asarray(output)[...] = result

    types = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), like)
    return buffer_callback(callback, types, vmap_method="sequential")(*arguments)


def deferred[T](function: Callable[..., T], like: T, *arguments: PyTree) -> T:
    """`function(*arguments)`, in float64. It is not even traced until the program gets here."""
    leaves, structure = jax.tree.flatten(arguments)
    compiled = _compiled(function, structure)

    def run(*arrays: np.ndarray) -> list:
        with (
            jax.enable_x64(),
            jax.disable_jit(False),
            jax.transfer_guard("allow"),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.set_mesh(None),
        ):
            return compiled(*arrays)

    return on_host(run, like, *leaves)


@cache
def _compiled(function: Callable[..., PyTree], structure: Any) -> Callable[..., list]:
    def of_leaves(*leaves: Any) -> list:
        return jax.tree.leaves(function(*structure.unflatten(leaves)))

    return jax.jit(of_leaves, out_shardings=jax.sharding.make_single_device_sharding(_own_device()))


@cache
def _own_device() -> Any:
    """A CPU with threads of its own. Those of JAX's may all be waiting for the callback."""
    return xla_client.make_cpu_client(asynchronous=False).devices()[0]
