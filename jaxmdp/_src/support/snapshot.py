"""Users' functions as they are now.

JAX caches a compiled function by its identity. So it misses a change to anything that the function
reads, and compiles a new but equal function again. Here a function is traced at every call, its
arrays become arguments, and the cache's key is the program itself.
"""

import io
import pickle
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, primitives, subjaxprs
from jax.tree_util import Partial
from jaxtyping import Array, PyTree

from jaxmdp._src.support.arrays import is_float, is_traced
from jaxmdp._src.support.entry import without_mesh
from jaxmdp._src.support.jaxprs import (
    NO_MESH,
    copy_array,
    copy_jaxpr,
    fingerprint,
    is_own,
    without_devices,
)

_ORDER = 3
"""The derivatives of custom rules to keep: an objective's gradient, and two more by the caller."""


def is_library_function(function: Callable[..., Any]) -> bool:
    """Whether it is this package's very own, or a `Partial` of one. Those cannot change."""
    function = function.func if isinstance(function, Partial) else function
    module, name = (str(getattr(function, key, "")) for key in ("__module__", "__name__"))
    return module.startswith("jaxmdp.") and getattr(sys.modules.get(module), name, None) is function


def as_partial(function: Callable[..., PyTree]) -> Partial:
    return function if isinstance(function, Partial) else Partial(function)


def snapshot(function: Callable[..., PyTree], *examples: PyTree) -> Partial:
    """A copy of `function`, for arguments like `examples`, that no later change can reach.

    It is a pytree whose leaves are the floats that `function` read, so `jit` takes it as it is.
    """
    examples = jax.tree.map(_plain_type, examples)
    return _snapshot(function, examples, _ORDER)


def has_primitive(function: Partial, name: str) -> bool:
    """Whether the user's own part of a snapshot applies the primitive of this name."""

    def search(jaxpr: Jaxpr) -> bool:
        nested = (inner for inner in subjaxprs(jaxpr) if not is_own(inner))
        return any(e.primitive.name == name for e in jaxpr.eqns) or any(map(search, nested))

    return search(function.func.jaxpr)  # type: ignore[attr-defined]


def _plain_type(leaf: Any) -> Any:
    return leaf if isinstance(leaf, jax.ShapeDtypeStruct) else without_devices(jax.typeof(leaf))


def _snapshot(function: Callable[..., PyTree], examples: tuple, order: int) -> Partial:
    # The numbers bound by a `Partial` are traced too. The function itself stays out of the
    # arguments, or JAX's caches would keep it alive.
    bound, layout = jax.tree.flatten(as_partial(function))

    def call(bound: list, *given: PyTree) -> PyTree:
        return jax.tree.unflatten(layout, bound)(*given)

    with jax.disable_jit(False):
        jaxpr, results = jax.make_jaxpr(call, return_shape=True)(bound, *examples)
    constants = [np.array(x) if isinstance(x, np.ndarray) else x for x in jaxpr.consts + bound]
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in constants)]
    on_mesh = not all(mesh.empty for mesh in meshes)
    copy, key = copy_jaxpr(jaxpr.with_consts([]), partial(_copy_rule, order), on_mesh)
    # Concrete integers stay in the program, so that a model that holds them is differentiable.
    fixed = {
        index: copy_array(constant)
        for index, constant in enumerate(constants[: jaxpr.num_consts])
        if not is_traced(constant) and not is_float(constant)
    }
    structure = jax.tree.structure(results)
    key = key, structure, tuple(fixed), *map(fingerprint, fixed.values())
    leaves = [None if index in fixed else leaf for index, leaf in enumerate(constants)]
    return Partial(_Program(key, hash(key), copy, fixed, structure), leaves)


@dataclass(frozen=True)
class _Program:
    key: Hashable = field(hash=False, repr=False)
    digest: int = field(repr=False)
    """The hash of `key`, which `jit` asks for at every call."""
    jaxpr: Jaxpr = field(compare=False, repr=False)
    fixed: dict[int, Any] = field(compare=False, repr=False)
    results: Any = field(compare=False)

    def __call__(self, constants: list, *arguments: PyTree) -> PyTree:
        def replay(inputs: list[Array]) -> list[Array]:
            # A float64 routine widens every float that it is given.
            inputs = [
                jnp.asarray(x, aval.dtype) if is_float(aval) else x
                for x, aval in zip(inputs, self.jaxpr.in_avals, strict=True)
            ]
            return jax.core.eval_jaxpr(self.jaxpr, [], *inputs)

        inputs = [self.fixed.get(index, leaf) for index, leaf in enumerate(constants)]
        outputs = without_mesh(replay, inputs + jax.tree.leaves(arguments))
        return jax.tree.unflatten(self.results, outputs)

    def __reduce__(self) -> tuple:
        _Pickler(file := io.BytesIO()).dump((self.key, self.jaxpr, self.fixed, self.results))
        return _unpickle, (file.getvalue(),)


def _unpickle(data: bytes) -> _Program:
    key, *rest = pickle.loads(data)
    return _Program(key, hash(key), *rest)


class _Pickler(pickle.Pickler):
    def reducer_override(self, part: Any) -> Any:
        if isinstance(part, Primitive):
            _find_primitive(part.name)
            return _find_primitive, (part.name,)
        if isinstance(part, np.ndarray) and hasattr(part, "aval"):  # JAX's own way loses its type.
            return type(part), (np.asarray(part), part.aval)
        is_location = isinstance(part, source_info_util.SourceInfo)
        return (source_info_util.new_source_info, ()) if is_location else NotImplemented


def _find_primitive(name: str) -> Primitive:
    for value in (vars(primitives) | vars(jax.lax)).values():
        if isinstance(value, Primitive) and value.name == name:
            return value
    raise pickle.PicklingError(f"A step that uses {name} cannot be pickled. Pass tabulate=True.")


def _copy_rule(order: int, equation: JaxprEqn, body: Jaxpr) -> tuple[dict[str, Any], Hashable]:
    """Take a snapshot of the rule of a `custom_jvp` or a `custom_vjp` too."""
    primitive, inputs = equation.primitive, [atom.aval for atom in equation.invars]
    is_forward = primitive.name == "custom_jvp_call"

    def call(*arguments: Array) -> list[Array]:
        return primitive.bind(*arguments, **primitive.get_bind_params(equation.params))

    def derivative(primals: list[Array], vectors: list[Array]) -> Any:
        return (
            jax.jvp(call, primals, vectors) if is_forward else jax.vjp(call, *primals)[1](vectors)
        )

    ends = equation.invars if is_forward else equation.outvars
    vectors = [atom.aval.to_tangent_aval() for atom in ends]
    rule: Any = "Custom rules in a function given to jaxmdp keep three orders of derivative."
    if order:
        try:
            with equation.ctx.manager:
                rule = _snapshot(derivative, (inputs, vectors), order - 1)
        except Exception as error:  # A rule that is never used may be missing or broken.
            rule = f"A custom derivative rule failed: {error}"
    leaves, structure = jax.tree.flatten(rule)
    key = rule if isinstance(rule, str) else (structure, *map(fingerprint, leaves))
    return _RuleParams(body, rule, is_forward), key


class _RuleParams(dict):
    """The parameters of a call of `body` whose derivative is a snapshot, or an error's text."""

    def __init__(self, body: Jaxpr, rule: Partial | str, is_forward: bool) -> None:
        def call(*arguments: Array) -> list[Array]:
            return jax.core.eval_jaxpr(body, body.consts, *arguments)

        def derivative(primals: Any, vectors: Any) -> Any:
            if isinstance(rule, str):
                raise NotImplementedError(rule)
            return rule(primals, vectors)

        custom: Any = (jax.custom_jvp if is_forward else jax.custom_vjp)(call)
        if is_forward:
            custom.defjvp(derivative)
        else:
            custom.defvjp(lambda *primals: (custom(*primals), primals), derivative)
        with jax.sharding.use_abstract_mesh(NO_MESH):
            [equation] = jax.make_jaxpr(custom)(*body.in_avals).eqns
        super().__init__(equation.params)
        self.parts = body, rule, is_forward

    def __reduce__(self) -> tuple:
        return _RuleParams, self.parts
