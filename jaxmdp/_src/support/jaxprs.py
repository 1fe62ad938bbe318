"""Copies of traced programs that share nothing with the user, and keys that compare their contents.

JAX compares programs by identity, and a program keeps references to the NumPy arrays that it read,
to the mesh it was traced under, and to derivative rules that are still Python functions.
"""

import hashlib
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import DropVar, Jaxpr, JaxprEqn, Literal, Var, new_jaxpr_eqn, primitives
from jax.sharding import AbstractMesh, NamedSharding

from jaxmdp._src.support.arrays import is_traced

NO_MESH = AbstractMesh((), ())
_PACKAGE = str(Path(__file__).parents[2])
_CASTS = {"pvary", "relabel_varying_axes", "reshard"}

type RuleCopier = Callable[[JaxprEqn, Jaxpr], tuple[dict[str, Any], Hashable]]
"""From a call with a custom derivative, and a copy of its body: new parameters, and their key."""


def copy_jaxpr(jaxpr: Jaxpr, copy_rule: RuleCopier, on_mesh: bool) -> tuple[Jaxpr, Hashable]:
    """A copy of `jaxpr` for use under any mesh or none, and a key that equal programs share."""
    numbers: dict[Var, int] = {}
    copies: dict[Var, Var] = {}

    def copy_atom(atom: Any) -> Any:
        if isinstance(atom, Literal):
            return Literal(copy_array(atom.val), without_devices(atom.aval))
        if atom not in copies:
            numbers[atom] = len(numbers)
            is_plain = not on_mesh or isinstance(atom, DropVar)
            copies[atom] = atom if is_plain else Var(without_devices(atom.aval))
        return copies[atom]

    def names(atoms: list) -> tuple:
        return tuple(fingerprint(a.val) if isinstance(a, Literal) else numbers[a] for a in atoms)

    def copy_parameter(value: Any) -> tuple[Any, Hashable]:
        if isinstance(value, Jaxpr) and (on_mesh or not is_own(value)):
            return copy_jaxpr(value, copy_rule, on_mesh)
        if type(value) is tuple and value and isinstance(value[0], Jaxpr):
            return tuple(zip(*map(copy_parameter, value), strict=True))  # type: ignore[return-value]
        return (None, None) if on_mesh and isinstance(value, NamedSharding) else (value, value)

    inputs, equations, keys = [copy_atom(var) for var in jaxpr.all_invars], [], []
    for equation in jaxpr.eqns:
        primitive, params, key = equation.primitive, equation.params, None
        if primitive.name in ("custom_jvp_call", "custom_vjp_call"):
            body, body_key = copy_jaxpr(params["call_jaxpr"], copy_rule, on_mesh)
            params, key = copy_rule(equation, body)
            keys.append(body_key)
        elif on_mesh and primitive.name in _CASTS:
            primitive, params = primitives.copy_p, {}
        else:
            pairs = {name: copy_parameter(value) for name, value in params.items()}
            params = {name: pair[0] for name, pair in pairs.items()}
            key = tuple(pair[1] for pair in pairs.values())
        reads, writes = ([*map(copy_atom, atoms)] for atoms in (equation.invars, equation.outvars))
        with equation.ctx.manager, jax.sharding.use_abstract_mesh(NO_MESH):
            copy = new_jaxpr_eqn(
                reads, writes, primitive, params, equation.effects, equation.source_info
            )
        equations.append(copy)
        keys.append((primitive, key, names(equation.invars), copy.ctx))
    copied = jaxpr.replace(
        constvars=inputs[: jaxpr.num_consts],
        invars=inputs[jaxpr.num_consts :],
        outvars=[copy_atom(atom) for atom in jaxpr.outvars],
        eqns=equations,
        consts=[copy_array(constant) for constant in jaxpr.consts],
    )
    signature = tuple(var.aval for var in inputs), names(jaxpr.outvars)
    return copied, (signature, *keys, *map(fingerprint, jaxpr.consts))


def is_own(jaxpr: Jaxpr) -> bool:
    """Whether it came from a `jit` of this package, whose cache gives equal programs one object."""
    return str(jaxpr.debug_info.func_filename).startswith(_PACKAGE)


def without_devices(aval: Any) -> Any:
    if not isinstance(aval, jax.core.ShapedArray) or aval.sharding.mesh.empty:
        return aval
    with jax.sharding.use_abstract_mesh(NO_MESH):
        return jax.core.ShapedArray(aval.shape, aval.dtype, aval.weak_type)


def copy_array(array: Any) -> Any:
    """JAX reuses its float32 copy of a NumPy array while that copy lives, so it is never kept."""
    if isinstance(array, np.ndarray):
        return array.copy()
    is_on_mesh = isinstance(array, jax.Array) and not jax.typeof(array).sharding.mesh.empty
    return np.array(array) if is_on_mesh and not (is_traced(array) or _is_key(array)) else array


def fingerprint(value: Any) -> Hashable:
    if is_traced(value):
        return object()
    with jax.ensure_compile_time_eval():
        array = np.asarray(jax.random.key_data(value) if _is_key(value) else value)
    return without_devices(jax.typeof(value)), hashlib.sha256(array.tobytes()).digest()


def _is_key(value: Any) -> bool:
    return jnp.issubdtype(jax.typeof(value).dtype, jax.dtypes.prng_key)
