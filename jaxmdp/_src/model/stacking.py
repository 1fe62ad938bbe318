"""Several models as one pytree, to map over."""

from collections.abc import Iterable
from dataclasses import fields
from typing import Any

import jax

from jaxmdp._src.kernels import Overflow, Table
from jaxmdp._src.model.parts import Parts
from jaxmdp._src.model.process import Model, check_model
from jaxmdp._src.support.arrays import namespace, to_device, to_host

_OPTIONS = {"states": "state_labels", "actions": "action_labels", "has_two_layouts": "action_axis"}
"""The constructor's argument behind each field of `Labels` that is named otherwise."""


def stack[M: Model](models: Iterable[M]) -> M:
    """Models of one size and storage as a single pytree, for `jax.vmap` and `sweep`.

    Args:
        models: they must share their labels and options. Sparse ones are padded to one width.

    Returns:
        A model whose every array has a new first axis.

    Raises:
        ValueError: if there are none, or two differ in more than their numbers.

    Example:
        >>> import jaxmdp as jm
        >>> both = jm.stack([jm.MRP([[1.0]], [1]), jm.MRP([[1.0]], [3])])
        >>> jax.vmap(jm.values, (0, None))(both, 0.5).tolist()
        [[2.0], [6.0]]
    """
    if isinstance(models, Model):
        raise TypeError("stack takes a list of models, not a single one.")
    if not (models := list(models)):
        raise ValueError("stack needs at least one model.")
    for index, model in enumerate(models):
        check_model(model)
        if (difference := _difference(models[0], model)) is not None:
            raise ValueError(f"models[0] and models[{index}] cannot be stacked: {difference}")
    parts = [to_host(model.parts) for model in models]
    if isinstance(parts[0].kernel, Table):
        width = max(each.kernel.width for each in parts)
        extra = max(len(each.kernel.overflow.rows) if each.kernel.overflow else 0 for each in parts)
        parts = [_padded(each, width, extra) for each in parts]
    stacked = jax.tree.map(lambda *leaves: namespace(leaves).stack(leaves), *parts)
    return models[0].of(to_device(stacked), models[0].labels)


def _difference(first: Model, other: Model) -> str | None:
    if first.has_actions != other.has_actions:
        return "one is an MRP and one an MDP."
    if first.kernel.shape != other.kernel.shape:
        return f"their states and actions number {first.kernel.shape} and {other.kernel.shape}."
    for name in (field.name for field in fields(first.labels)):
        if getattr(first.labels, name) != getattr(other.labels, name):
            option = _OPTIONS.get(name, name)
            return f"they differ in {option}. Build them with the same."
    if (first.parts.payoffs is None) != (other.parts.payoffs is None):
        return (
            "only one has a reward for each transition. To keep only the expected ones, use "
            "model.replace(rewards=model.rewards)."
        )
    are_tables = isinstance(first.kernel, Table) and isinstance(other.kernel, Table)
    if not are_tables and _layout(first) != _layout(other):
        return (
            f"their storage ({first.kernel.describe()}, and {other.kernel.describe()}) is not "
            "laid out alike. Build them in one way, or call to_dense() on each."
        )
    return None


def _layout(model: Model) -> tuple:
    leaves, structure = jax.tree.flatten(model.kernel)
    return structure, [leaf.shape for leaf in leaves]


def _padded(parts: Parts, width: int, extra: int) -> Parts:
    """The same model, padded to `width` columns and `extra` entries of overflow."""
    table: Any = parts.kernel
    xp = namespace(table, parts.payoffs)

    def pad(array: Any, length: int, **mode: Any) -> Any:
        return xp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, length - array.shape[-1])], **mode)

    overflow = None
    if extra:
        old = table.overflow or Overflow(xp.zeros(1, "int32"), xp.zeros(1, "int32"), xp.zeros(1))
        indices = (pad(column, extra, mode="edge") for column in (old.rows, old.next_states))
        overflow = Overflow(next(indices), next(indices), pad(old.probabilities, extra))
    if (payoffs := parts.payoffs) is not None:
        beyond = xp.zeros(0) if payoffs[1] is None else payoffs[1]
        payoffs = pad(payoffs[0], width), pad(beyond, extra) if extra else None
    columns = pad(table.next_states, width, mode="edge"), pad(table.probabilities, width)
    return parts._replace(kernel=Table(*columns, overflow), payoffs=payoffs)
