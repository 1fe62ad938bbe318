"""Users' functions as they are now.

JAX caches a compiled function by its identity, so it would miss a change to a global or to an
attribute that the function reads. Here the cache's key also holds what the function computes.
"""

import hashlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.tree_util import Partial
from jaxtyping import Array, PyTree

from jaxmdp._src.support.arrays import is_traced


@dataclass(frozen=True)
class _Keyed:
    key: Hashable
    function: Callable[..., PyTree] = field(compare=False)

    def __call__(self, *arguments: PyTree, **options: PyTree) -> PyTree:
        return self.function(*arguments, **options)


def current(function: Callable[..., PyTree], use: Callable[..., PyTree], *examples: PyTree) -> Any:
    """`function`, as a static argument that differs if `use(function, *examples)` has changed."""
    if str(getattr(function, "__module__", None)).startswith("jaxmdp."):
        return function
    program = jax.make_jaxpr(lambda *arguments: use(function, *arguments))(*examples)
    return _Keyed((function, _fingerprint(program)), function)


def frozen(function: Callable[..., PyTree], *examples: PyTree) -> Partial:
    """A copy of `function`, for arguments like `examples`, that no later change can reach."""
    # The new lambda gets past the cache of traces.
    program, shapes = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*examples)
    jaxpr, kept = program.jaxpr, [None if is_traced(c) else _copy(c) for c in program.consts]

    def replay(tracers: list[Array], *arguments: PyTree) -> PyTree:
        remaining = iter(tracers)
        constants = [next(remaining) if constant is None else constant for constant in kept]
        results = jax.core.eval_jaxpr(jaxpr, constants, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    tracers = [constant for constant in program.consts if is_traced(constant)]
    return Partial(_Keyed((function, _fingerprint(program)), replay), tracers)


def _copy(constant: Any) -> Any:
    return constant if isinstance(constant, jax.Array) else np.array(constant)


def _fingerprint(program: ClosedJaxpr) -> Hashable:
    digest = hashlib.sha256(str(program.jaxpr).encode())
    for constant in program.consts:
        if not is_traced(constant):
            is_key = jnp.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key)
            with jax.ensure_compile_time_eval():
                digest.update(
                    np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes()
                )
    return digest.digest()
