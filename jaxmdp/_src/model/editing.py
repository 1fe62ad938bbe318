"""A model's parts, from all the arguments of a constructor or from changes to some of them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxmdp._src.kernels import Storage
from jaxmdp._src.model.alignment import check_one_order
from jaxmdp._src.model.labels import Labels
from jaxmdp._src.model.parts import Parts
from jaxmdp._src.model.payoffs import TransitionRewards, is_per_transition
from jaxmdp._src.model.reader import Reader
from jaxmdp._src.model.states import uniform_start
from jaxmdp._src.model.transitions import read_labelled
from jaxmdp._src.support.arrays import is_staged, is_traced, namespace, to_host
from jaxmdp._src.support.checks import poison, require
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.types import Input

_ARRAYS = "transitions", "rewards", "initial", "terminal", "action_mask"
"""The arguments of a constructor that hold arrays."""


def read_action_axis(arguments: Mapping[str, Input], has_actions: bool) -> int | None:
    """None for an MRP."""
    if (axis := arguments.get("action_axis", 1)) not in (0, 1):
        raise ValueError(f"action_axis must be 0 or 1, not {axis!r}.")
    return axis if has_actions else None


def build(arguments: Mapping[str, Input], action_axis: int | None) -> tuple[Parts, Labels]:
    kernel, labels = read_labelled(arguments["transitions"], action_axis, Labels(), arguments)
    if action_axis == 0 and kernel.shape[0] == kernel.shape[1]:
        labels = replace(labels, has_two_layouts=True)
    arrays = {name: arguments.get(name) for name in _ARRAYS}
    check_one_order(labels, arrays)
    del arrays["transitions"]
    return Reader(kernel, action_axis, labels).read(**arrays), labels


def edit(
    old: Parts, labels: Labels, action_axis: int | None, changes: Mapping[str, Input]
) -> tuple[Parts, Labels]:
    """New parts, checked as a constructor would. New rewards alone cost no pass over P."""
    is_unsure = labels.has_two_layouts and "action_axis" not in changes
    if is_unsure and ("transitions" in changes or is_per_transition(changes.get("rewards", 0), 1)):
        raise ValueError(
            "This model was built with action_axis=0 and has as many actions as states, so "
            "new arrays could be either way round. Pass action_axis again."
        )
    are_traced = changes and all(isinstance(new, jax.core.Tracer) for new in changes.values())
    if not are_traced or is_staged():
        return _edit(old, labels, action_axis, changes)
    # Under a bare `grad` or `vmap`, dozens of checks would each be dispatched alone.
    new = _edit_at_once(old, labels, action_axis, dict(changes))
    return new._replace(kernel=new.kernel or old.kernel), labels


@entry_point(static_argnames=("labels", "action_axis"))
def _edit_at_once(
    old: Parts, labels: Labels, action_axis: int | None, changes: dict[str, Input]
) -> Parts:
    new = _edit(old, labels, action_axis, changes)[0]
    return new._replace(kernel=None) if new.kernel is old.kernel else new  # type: ignore[arg-type]


def _edit(
    old: Parts, labels: Labels, action_axis: int | None, changes: Mapping[str, Input]
) -> tuple[Parts, Labels]:
    is_settled = not changes.keys() & {"transitions", "terminal"}
    host: Parts = to_host(old._replace(kernel=None) if is_settled else old)  # type: ignore[arg-type]
    kernel = old.kernel if is_settled else host.kernel
    if "transitions" in changes:
        kernel, labels = read_labelled(changes["transitions"], action_axis, labels, changes)
    else:
        labels = labels.edited(kernel.shape, changes)
    check_one_order(labels, {name: changes[name] for name in _ARRAYS if name in changes})

    if "rewards" in changes:
        rewards = changes["rewards"]
    elif old.payoffs is None:
        rewards = host.given_rewards(host.own_rewards)
        rewards = rewards[:, 0] if action_axis is None else rewards
    else:
        rewards = _kept_payoffs(host, old.kernel, kernel, "transitions" in changes)
    new = Reader(kernel, action_axis, labels, is_settled).read(
        rewards,
        changes.get("initial", host.initial),
        changes.get("terminal", host.terminal > 0),
        changes.get("action_mask", host.legal > 0),
    )

    if "initial" not in changes:
        new = new._replace(has_default_start=old.has_default_start)
        if "terminal" in changes:
            default = uniform_start(new.terminal > 0).astype(new.initial.dtype)
            new = new._replace(initial=jnp.where(old.has_default_start > 0, default, new.initial))
    valid = require(
        namespace(host.rewards).isfinite(host.rewards).all(),
        lambda: (
            "This model came from bad input to a constructor under jit, so it cannot be edited."
        ),
        host.rewards,
    )
    if changes.keys() & {"terminal", "action_mask"} and {"transitions", "rewards"} - changes.keys():
        valid &= require(
            old.playable() | ~new.playable(),
            lambda s, _: (
                f"The model did not keep the rows of {labels.state(s)} that were terminal or "
                "masked. To bring them back, pass transitions and rewards too."
            ),
        )
    if "transitions" not in changes and (is_traced(host.dead_ends) or host.dead_ends.any()):
        valid &= require(
            to_host(new.dead_ends) + to_host(new.terminal) >= host.dead_ends,
            lambda s: (
                f"The model ignored the transitions from {labels.state(s)}, a dead end. To give it "
                "finite rewards, pass transitions too. To keep it a dead end, give it -inf."
            ),
        )
    return new._replace(rewards=poison(new.rewards, valid)), labels


def _kept_payoffs(old: Parts, was: Storage, now: Storage, has_moved: bool) -> TransitionRewards:
    if has_moved and not (was.is_dense and now.is_dense):
        raise ValueError(
            "This model has a reward for each of its transitions, so new sparse transitions "
            "need new rewards too. Pass both."
        )

    def unpaid_at_ends(table: Any) -> Any:
        # A terminal state now loops, and a reward for that loop was never meant to be paid.
        ends = old.terminal[:, None, None] > 0
        return namespace(old).where(ends, 0, table) if table.ndim == 3 else table

    return TransitionRewards(jax.tree.map(unpaid_at_ends, old.payoffs))
