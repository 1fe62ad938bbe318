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
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.snapshot import snapshot
from jaxmdp._src.support.types import Scalar

type Optimizer = optax.GradientTransformation | None
"""None stands for the default."""


class Position(NamedTuple):
    params: PyTree
    optimizer_state: optax.OptState


def begin(
    optimizer: Optimizer, landscape: Landscape, params: PyTree, state: optax.OptState | None
) -> tuple[Position, Partial]:
    """Where a run begins, with the `state` of an earlier one if any, and its bound `move`."""
    if optimizer is None:
        position, bound = _default_position(landscape, params), _DEFAULT_MOVE
    else:
        position = _first_position(optimizer, landscape, params)
        is_plain = not (landscape.is_natural or landscape.is_projected)
        if not is_plain and _contains(position.optimizer_state, optax.ScaleByLBFGSState):
            raise ValueError(
                "L-BFGS estimates curvature from true gradients and its own steps, so natural or "
                "projected ones would lead it downhill. Leave out that option, or use optax.sgd."
            )
        bound = _snapshot_move(optimizer, landscape, position)
    resumed = position if state is None else Position(position.params, state)
    if jax.tree.structure(resumed) != jax.tree.structure(position):  # type: ignore[operator]
        raise ValueError(
            "start was made by a different optimizer. Pass the same one again, or pass "
            "params=start.params to change it."
        )
    return resumed, bound


def _first_position(optimizer: Optimizer, landscape: Landscape, params: PyTree) -> Position:
    position = Position(params, _adapted(optimizer, landscape).init(params))
    return _typed_like(position, position)


@entry_point
def _default_position(landscape: Landscape, params: PyTree) -> Position:
    return _first_position(None, landscape, params)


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
    if _contains(state, optax.contrib.SAMState):
        extras = {"grad_fn": lambda params, _: jax.grad(loss)(params)}
    elif _contains(state, optax.contrib.HutchinsonState):
        extras["obj_fn"] = loss
    updates, state = _adapted(optimizer, landscape).update(downhill, state, params, **extras)
    params = landscape.feasible(optax.apply_updates(params, updates))
    return _typed_like(Position(params, state), position)


_DEFAULT_MOVE = Partial(move, None)


def _snapshot_move(
    optimizer: optax.GradientTransformation, landscape: Landscape, at: Position
) -> Partial:
    """Tracing takes milliseconds, so the snapshot of an optimiser that cannot change is cached."""
    examples = landscape, at, jax.ShapeDtypeStruct((), default_float()), at.params, at.params
    try:
        leaves, structure = jax.tree.flatten(examples[:2])
        key = _settings(optimizer), structure, *map(jax.typeof, leaves)
    except TypeError, ValueError, RecursionError:
        return snapshot(partial(move, optimizer), *examples)
    cached = _cache_entry(key)
    if not cached:
        cached.append(snapshot(partial(move, optimizer), *examples))
    return cached[0]


@lru_cache(maxsize=64)
def _cache_entry(key: Hashable) -> list[Partial]:
    """The same list for an equal key, which the caller fills the first time."""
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


def _contains(state: optax.OptState, kind: type) -> bool:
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
    except TypeError, ValueError, AttributeError:  # It takes other arguments than the loss.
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
    """A loop's state must keep its dtypes. A weak dtype would also compile the next stage again."""

    def convert(leaf: Any, like: Any) -> Any:
        dtype = jnp.asarray(like).dtype
        is_key = jnp.issubdtype(dtype, jax.dtypes.prng_key)
        return leaf if is_key else jax.lax.convert_element_type(leaf, dtype)

    return jax.tree.map(convert, position, model)
