"""Applying a model's transitions to any array, forwards and backwards."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmdp._src.model.alignment import aligned
from jaxmdp._src.model.process import Model, check_model, in_default_float
from jaxmdp._src.support.arrays import as_array, default_float, is_traced
from jaxmdp._src.support.checks import check_finite, poison
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.types import Input


def expect(model: Model, f: Input) -> Float[Array, "S ..."]:
    """Σ_s' P(s' | s, a) f[s']: the expectation of `f` after one step, however P is stored.

    Args:
        model: an `MRP` or an `MDP`. Terminal states stay where they are.
        f: (S, ...) finite numbers, such as values or features.

    Returns:
        (S, A, ...), or (S, ...) for an MRP. The entries of masked actions are finite, but mean
        nothing.

    Raises:
        ValueError: if `f` does not begin with an axis of states, or is not finite.

    Example:
        >>> import jaxmdp as jm
        >>> jm.expect(jm.MRP([[0.75, 0.25], [0, 1]], [0, 0]), [4, 8]).tolist()
        [5.0, 8.0]
    """
    check_model(model)
    return _expect(in_default_float(model), _read(model, f, "f", "S"))


def push(model: Model, mass: Input) -> Float[Array, "S ..."]:
    """Σ_(s, a) mass[s, a] P(s' | s, a): where `mass` is one step later. It transposes `expect`.

    Args:
        model: an `MRP` or an `MDP`. Terminal states keep their mass.
        mass: (S, A, ...) finite numbers, or (S, ...) for an MRP. Give masked actions none.

    Returns:
        (S, ...).

    Raises:
        ValueError: if `mass` does not begin with those axes, or is not finite.

    Example:
        >>> import jaxmdp as jm
        >>> jm.push(jm.MRP([[0.75, 0.25], [0, 1]], [0, 0]), [1, 0]).tolist()
        [0.75, 0.25]
    """
    check_model(model)
    layout = "SA" if model.has_actions else "S"
    return _push(in_default_float(model), _read(model, mass, "mass", layout))


def _read(model: Model, data: Input, name: str, layout: str) -> Any:
    layouts = (layout + "." * extra for extra in range(4))
    array = as_array(aligned(data, name, model.labels, *layouts), name)
    if array.shape[: len(layout)] != (leading := model.kernel.shape[: len(layout)]):
        axes = ", ".join(map(str, leading))
        raise ValueError(f"{name} must have shape ({axes}, ...), not {array.shape}.")
    if not is_traced(array):
        # Whether 0 × inf is met, and gives NaN, would depend on the storage.
        check_finite(array, name)
    return array.astype(default_float())


@entry_point
def _expect(model: Model, f: Array) -> Array:
    columns = f.reshape(len(f), math.prod(f.shape[1:]))
    table = model.kernel.expect(f) if f.ndim == 1 else jax.vmap(model.kernel.expect, 1, 2)(columns)
    shape = model.kernel.shape[: 1 + model.has_actions] + f.shape[1:]
    return poison(table.reshape(shape), _is_valid(model))


@entry_point
def _push(model: Model, mass: Array) -> Array:
    kernel, rest = model.kernel, mass.shape[1 + model.has_actions :]
    columns = mass.reshape(*kernel.shape, math.prod(rest))
    moved = jax.vmap(kernel.push, 2, 1)(columns) if rest else kernel.push(columns[..., 0])
    return poison(moved.reshape(model.num_states, *rest), _is_valid(model))


def _is_valid(model: Model) -> Array:
    """Bad input makes every reward NaN, so one of them tells."""
    return ~jnp.isnan(model.parts.rewards[0, 0])
