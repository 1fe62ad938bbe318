"""A call that runs in float64 together with all its derivatives, whatever JAX's setting.

The long run of a slow chain has derivatives that are small differences of large solutions, which
float32 would lose. Each transform of this primitive is itself, on a transformed function.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree

from jaxmdp._src.support.arrays import default_float, is_float
from jaxmdp._src.support.derivatives import is_zero, sparse_jvp
from jaxmdp._src.support.float64 import in_float64

type _Flat = Callable[..., list[Array]]


def call_in_float64(function: _Flat, *arguments: PyTree) -> list[Array]:
    """`function(*arguments)`, which returns floats and must not close over arrays."""
    if default_float() == np.float64:
        return function(*arguments)
    leaves, structure = jax.tree.flatten(arguments)
    return _call_p.bind(*leaves, function=_Flattened(function, structure))


# These are dataclasses so that equal functions share a trace.
@dataclass(frozen=True)
class _Flattened:
    function: _Flat
    structure: Any

    def __call__(self, *leaves: Array) -> list[Array]:
        return self.function(*self.structure.unflatten(leaves))


@dataclass(frozen=True)
class _Mapped:
    function: _Flat
    axes: tuple[int | None, ...]

    def __call__(self, *leaves: Array) -> list[Array]:
        return jax.vmap(self.function, self.axes)(*leaves)


@dataclass(frozen=True)
class _Tangent:
    """It takes the arguments of `function`, and then the tangents of those that move."""

    function: _Flat
    moves: tuple[bool, ...]

    def __call__(self, *leaves: Array) -> list[Array]:
        primals, given = leaves[: len(self.moves)], iter(leaves[len(self.moves) :])
        pairs = zip(primals, self.moves, strict=True)
        tangents = [next(given) if moves else ad.Zero(jax.typeof(x)) for x, moves in pairs]
        return sparse_jvp(lambda primals: self.function(*primals), primals, tangents)


@dataclass(frozen=True)
class _Transposed:
    """It takes the arguments in which `function` is not linear, and then the cotangents."""

    function: _Flat
    linear_shapes: tuple[tuple[int, ...] | None, ...]

    def __call__(self, *leaves: Array) -> list[Array]:
        count = self.linear_shapes.count(None)

        def of_linear(*linear: Array) -> list[Array]:
            fixed, free = iter(leaves[:count]), iter(linear)
            return self.function(*(next(fixed if s is None else free) for s in self.linear_shapes))

        likes = [jax.ShapeDtypeStruct(s, np.float64) for s in self.linear_shapes if s is not None]
        return list(jax.linear_transpose(of_linear, *likes)(list(leaves[count:])))


def _run(*leaves: Array, function: _Flat) -> list[Array]:
    return in_float64(function, *leaves)


def _batch(_: Any, leaves: list[Array], axes: list, *, function: _Flat) -> tuple[list, list]:
    is_mapped = any(axis is not None for axis in axes)
    function = _Mapped(function, tuple(axes)) if is_mapped else function
    results = _call_p.bind(*leaves, function=function)
    return results, [0 if is_mapped else None] * len(results)


def _jvp(primals: list[Array], tangents: list[Any], *, function: _Flat) -> tuple[list, list]:
    moves = tuple(is_float(x) and not is_zero(t) for x, t in zip(primals, tangents, strict=True))
    moving = [tangent for tangent, moves in zip(tangents, moves, strict=True) if moves]
    changes = _call_p.bind(*primals, *moving, function=_Tangent(function, moves))
    return _call_p.bind(*primals, function=function), changes


def _transpose(cotangents: list[Any], *leaves: Any, function: _Flat) -> list:
    shapes = tuple(x.aval.shape if ad.is_undefined_primal(x) else None for x in leaves)
    known = [x for x in leaves if not ad.is_undefined_primal(x)]
    cotangents = [ad.instantiate_zeros(cotangent) for cotangent in cotangents]
    results = iter(_call_p.bind(*known, *cotangents, function=_Transposed(function, shapes)))
    return [None if shape is None else next(results) for shape in shapes]


_call_p = Primitive("float64_call")
_call_p.multiple_results = True
_call_p.def_impl(_run)
_call_p.def_abstract_eval(lambda *types, **f: jax.make_jaxpr(partial(_run, **f))(*types).out_avals)
mlir.register_lowering(_call_p, mlir.lower_fun(_run, multiple_results=True))
batching.fancy_primitive_batchers[_call_p] = _batch
ad.primitive_jvps[_call_p] = _jvp
ad.primitive_transposes[_call_p] = _transpose
