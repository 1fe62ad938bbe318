"""One way to call any optax optimiser, whatever else it needs besides the gradient."""

from collections.abc import Hashable
from functools import lru_cache, partial
from types import FunctionType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial
from jaxtyping import PyTree

from jaxmdp._src.optimize import rprop
from jaxmdp._src.optimize.landscape import Landscape
from jaxmdp._src.support.arrays import default_float
from jaxmdp._src.support.snapshot import snapshot
from jaxmdp._src.support.types import Scalar

type Optimizer = optax.GradientTransformation | None
"""None stands for the default."""


class Position(NamedTuple):
    params: PyTree
    optimizer_state: optax.OptState


def begin(optimizer: Optimizer, landscape: Landscape, params: PyTree) -> Position:
    position = Position(params, _adapted(optimizer, landscape).init(params))
    return _typed_like(position, position)


def move(
    optimizer: Optimizer,
    landscape: Landscape,
    position: Position,
    value: Scalar,
    gradient: PyTree,
    direction: PyTree,
) -> Position:
    """One step uphill along `direction`, which is the `gradient` or else the natural gradient."""
    params, state = position
    # Optax minimises.
    downhill, loss = optax.tree.scale(-1, direction), landscape.loss
    extras = {"value": -value, "grad": optax.tree.scale(-1, gradient), "value_fn": loss}
    # SAM and the line searches refuse keywords that they do not know.
    if holds(state, optax.contrib.SAMState):
        extras = {"grad_fn": lambda params, _: jax.grad(loss)(params)}
    elif holds(state, optax.contrib.HutchinsonState):
        extras["obj_fn"] = loss
    updates, state = _adapted(optimizer, landscape).update(downhill, state, params, **extras)
    params = landscape.feasible(optax.apply_updates(params, updates))
    return _typed_like(Position(params, state), position)


def mover(optimizer: optax.GradientTransformation, landscape: Landscape, at: Position) -> Partial:
    """A snapshot of `move`. Tracing takes milliseconds, so one that cannot change is kept."""
    examples = landscape, at, jax.ShapeDtypeStruct((), default_float()), at.params, at.params
    try:
        leaves, structure = jax.tree.flatten(examples[:2])
        key = _settings(optimizer), structure, *map(jax.typeof, leaves)
    except TypeError, ValueError, RecursionError:
        return snapshot(partial(move, optimizer), *examples)
    kept = _slot(key)
    if not kept:
        kept.append(snapshot(partial(move, optimizer), *examples))
    return kept[0]


@lru_cache(maxsize=64)
def _slot(key: Hashable) -> list[Partial]:
    return []


def _settings(part: Any) -> Any:
    """All that `part` depends on, if that is only optax's own code and plain numbers."""
    if isinstance(part, FunctionType) and part.__code__.co_filename.startswith(optax.__path__[0]):
        return part.__code__, _settings([cell.cell_contents for cell in part.__closure__ or ()])
    if isinstance(part, tuple | list):
        return tuple(map(_settings, part))
    if isinstance(part, int | float | str | np.dtype | None):
        return type(part), part
    raise TypeError(f"{type(part)} may change.")


def holds(state: optax.OptState, kind: type) -> bool:
    """Whether any part of an optimiser's state is of this `kind`."""
    parts = jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, kind))
    return any(isinstance(part, kind) for part in parts)


def check_lower_bound(optimizer: optax.GradientTransformation, params: PyTree, loss: float) -> None:
    """Raise if `optimizer` descends from a positive loss, but not from this negative `loss`."""
    slope = optax.tree.ones_like(params)

    def descends(value: float) -> bool:
        updates, _ = optimizer.update(slope, optimizer.init(params), params, value=value)
        return bool(optax.tree.sum(updates) < 0)

    try:
        is_misled = descends(-loss) and not descends(loss)
    except TypeError, ValueError, AttributeError:  # It wants more than a loss, or less.
        return
    if is_misled:
        raise ValueError(
            "The optimizer's steps rest on a lower bound of the loss, which is minus the "
            f"objective, but the loss began below that bound, at {loss:.6g}. Give it minus the "
            "best objective, or less: f_min in optax.polyak_sgd, and lower_bound in momo."
        )


def _adapted(optimizer: Optimizer, landscape: Landscape) -> optax.GradientTransformationExtraArgs:
    if optimizer is None and landscape.is_projected:
        optimizer = rprop.for_probabilities()
    elif optimizer is None and landscape.logits_of is None:
        optimizer = rprop.for_logits(landscape.mdp.action_mask, landscape.mdp.parts.rewards)
    elif optimizer is None:
        optimizer = rprop.for_any_params()
    elif getattr(optimizer.init, "__module__", None) == optax.lookahead.__module__:
        optimizer = _with_slow_params(optimizer)
    return optax.with_extra_args_support(optimizer)


def _with_slow_params(lookahead: optax.GradientTransformation) -> optax.GradientTransformation:
    """Lookahead needs a second, slow copy of the parameters, which is kept in its state here."""

    def init(params: PyTree) -> tuple:
        return params, lookahead.init(optax.LookaheadParams.init_synced(params))

    def update(gradient: PyTree, state: tuple, params: PyTree) -> tuple[PyTree, tuple]:
        slow, inner = state
        updates, inner = lookahead.update(gradient, inner, optax.LookaheadParams(params, slow))
        return updates.fast, (optax.apply_updates(slow, updates.slow), inner)

    return optax.GradientTransformation(init, update)


def _typed_like(position: Position, model: Position) -> Position:
    """A loop's state may not change dtype, and a weak one would compile the next stage again."""

    def convert(leaf: Any, like: Any) -> Any:
        dtype = jnp.asarray(like).dtype
        is_key = jnp.issubdtype(dtype, jax.dtypes.prng_key)
        return leaf if is_key else jax.lax.convert_element_type(leaf, dtype)

    return jax.tree.map(convert, position, model)
