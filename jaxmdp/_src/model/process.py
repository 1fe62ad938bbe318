"""What `MRP` and `MDP` share: their properties, and copies with changes."""

import inspect
from collections.abc import Hashable
from functools import cached_property
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxmdp._src.kernels import Function, Split, Storage
from jaxmdp._src.model import listing
from jaxmdp._src.model.editing import build, edit, read_action_axis
from jaxmdp._src.model.labels import Labels
from jaxmdp._src.model.parts import Parts
from jaxmdp._src.model.transitions import export_transitions
from jaxmdp._src.support.arrays import (
    cast_floats,
    default_float,
    is_float,
    is_traced,
    to_host,
)
from jaxmdp._src.support.checks import check_fits
from jaxmdp._src.support.derivatives import with_derivative
from jaxmdp._src.support.reductions import all_of
from jaxmdp._src.support.subnormal import at_least_subnormal, is_positive, is_subnormal
from jaxmdp._src.support.summary import describe
from jaxmdp._src.support.types import ActionMask, Flag, Input, PerAction, PerState, StateMask


class Model:
    """What `MRP` and `MDP` share. Inside, an MRP is an MDP with one action."""

    has_actions: ClassVar[bool]
    parts: Parts
    labels: Labels

    def __init_subclass__(cls) -> None:
        # JAX rebuilds a model around stacked arrays or `in_axes`, which must skip the checks.
        jax.tree_util.register_pytree_node(
            cls,
            lambda model: (model.parts, model.labels),
            lambda labels, parts: cls.of(Parts(*parts), labels),
        )

    @classmethod
    def of(cls, parts: Parts, labels: Labels) -> Self:
        """A model of parts that are already checked."""
        model = object.__new__(cls)
        vars(model).update(parts=parts, labels=labels)
        return model

    def _build(self, arguments: dict[str, Input]) -> None:
        """Read the `arguments` of a constructor, which it passes as its `locals()`."""
        parts, labels = build(arguments, read_action_axis(arguments, self.has_actions))
        vars(self).update(parts=parts, labels=labels)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"A model cannot change. Use model.replace({name}=...) for a new one.")

    @property
    def kernel(self) -> Storage:
        return self.parts.kernel

    @property
    def num_states(self) -> int:
        """S."""
        return self.parts.rewards.shape[-2]

    @property
    def num_actions(self) -> int:
        """A, which is 1 for an MRP."""
        return self.parts.rewards.shape[-1]

    @property
    def transitions(self) -> Any:
        """P[s, s'] or P[s, a, s'] as an array or a `Sparse`, with terminal states absorbing."""
        return export_transitions(self.kernel, self.has_actions)

    @property
    def rewards(self) -> PerAction | PerState:
        """The expected reward r[s] or r[s, a]. It is 0 if masked, and −inf in a dead end."""
        rewards = self.parts.given_rewards() if self.may_have_dead_ends else self.parts.rewards
        return rewards if self.has_actions else rewards[..., 0]

    @property
    def transition_rewards(self) -> Any:
        """r(s, a, s'), laid out like `transitions`, or None if the model has only r(s, a).

        It is 0 in terminal states and for masked actions. For a sparse or function model it is a
        `Sparse`, with the rewards in place of the probabilities.
        """
        check_model(self)
        listed = listing.reward_entries(self.parts)
        return None if listed is None else export_transitions(listed[1], self.has_actions)

    @property
    def initial(self) -> PerState:
        """The distribution of the first state."""
        return self.parts.initial

    @property
    def terminal(self) -> StateMask:
        """True in the states that are absorbing and pay nothing."""
        return self.parts.terminal.astype(bool)

    @property
    def dead_ends(self) -> StateMask:
        """The states, terminal ones aside, whose every reward is −inf. They are worth −inf."""
        return self.parts.dead_ends.astype(bool)

    @cached_property
    def may_have_dead_ends(self) -> bool:
        """False only if it is known, without tracing, that there are none."""
        return is_traced(self.parts.dead_ends) or bool(np.asarray(self.parts.dead_ends).any())

    @property
    def action_mask(self) -> ActionMask:
        """True where an action is legal. Every state has one, so that it has a policy."""
        return self.parts.legal.astype(bool)

    @property
    def state_labels(self) -> tuple[Hashable, ...] | None:
        """The name of each state, if any were given."""
        return self.labels.states

    @property
    def action_labels(self) -> tuple[Hashable, ...] | None:
        """The name of each action, if any were given."""
        return self.labels.actions

    @property
    def time_limit(self) -> int | None:
        """The environment's limit on steps. Only `trajectories` applies it unasked."""
        return self.labels.time_limit

    @property
    def is_valid(self) -> Flag:
        """False if it was built from bad input under a transform, where nothing can raise."""
        return all_of(jnp.isfinite(self.parts.rewards))

    @cached_property
    def may_underflow(self) -> bool:
        """False only if it is known, without tracing, that no transition underflowed."""
        if is_traced(self.kernel) or isinstance(self.kernel, Function):
            return self.parts.rewards.dtype == np.float32
        leaves = filter(is_float, jax.tree.leaves(to_host(self.kernel)))
        return any(is_subnormal(leaf).any() for leaf in leaves)

    def replace(self, **changes: Input) -> Self:
        """A copy with some of the constructor's arguments changed, and checked as they would be.

        Args:
            **changes: arguments of the constructor. `action_axis` is 1 unless it is given again.

        Returns:
            The new model. Masked actions stay masked, even those that a reward of −inf masked.

        Raises:
            ValueError: as the constructor does, or if the change needs rows that the model ignored:
                those of a terminal state, a masked action or a dead end. Pass them again.
            TypeError: for an argument that the constructor does not take.

        Example:
            >>> import jaxmdp as jm
            >>> jm.MRP([[1.0]], [1]).replace(rewards=[2]).rewards.tolist()
            [2.0]
        """
        known = inspect.signature(type(self)).parameters
        if unknown := sorted(changes.keys() - known):
            raise TypeError(f"replace got {unknown[0]!r}, but it takes only {', '.join(known)}.")
        check_model(self)
        axis = read_action_axis(changes, self.has_actions)
        return self.of(*edit(self.parts, self.labels, axis, changes))

    def to_dense(self) -> Self:
        """The same model, with `transitions` an array.

        Returns:
            A dense model. Where a successor was listed twice, it pays the mean of the two rewards.

        Raises:
            ValueError: if the array would take over 16 GiB.

        Example:
            >>> import jaxmdp as jm
            >>> jm.MRP(jm.Sparse([[1], [0]], [[1], [1]]), [1, 0]).to_dense().transitions.tolist()
            [[0.0, 1.0], [1.0, 0.0]]
        """
        check_model(self)
        if self.kernel.is_dense:
            return self
        shape = *self.kernel.shape, self.num_states
        check_fits("The transitions", shape, default_float().itemsize, "Use jaxmdp.expect instead.")
        kernel, payoffs = listing.densify(in_default_float(self).parts)
        return self.of(self.parts._replace(kernel=kernel, payoffs=payoffs), self.labels)

    def __repr__(self) -> str:
        name, rewards = type(self).__name__, self.parts.rewards
        if getattr(rewards, "ndim", 0) < 2:
            return f"{name}({rewards!r}, ...)"
        facts = [f"stacked {list(rewards.shape[:-2])}"] * (rewards.ndim > 2)
        facts.append(f"{self.num_states:,} state{'s' * (self.num_states != 1)}")
        facts += [f"{self.num_actions:,} action{'s' * (self.num_actions != 1)}"] * self.has_actions
        facts.append(self.kernel.describe())
        if not is_traced(self):
            terminal, legal = np.asarray(self.parts.terminal), np.asarray(self.parts.legal)
            counts = {"terminal": (terminal > 0).sum(), "masked": (legal == 0).sum()}
            counts["dead-end"] = np.count_nonzero(self.parts.dead_ends)
            facts += [f"{count:,} {kind}" for kind, count in counts.items() if count]
        facts += [f"time limit {self.time_limit}"] * (self.time_limit is not None)
        return f"{name}({', '.join(facts)}; rewards {describe(self.rewards)})"


def check_model(model: Model, *, needs_actions: bool = False) -> None:
    if not isinstance(model, Model):
        raise TypeError(
            f"The model must be a jaxmdp.MRP or jaxmdp.MDP, not {type(model).__name__}."
        )
    if needs_actions and not model.has_actions:
        raise TypeError("This needs an MDP, but the model is an MRP, which has no actions.")
    if model.parts.rewards.ndim != 2:
        raise ValueError("This model is a stack of several. Map over it with jax.vmap.")


def in_default_float[M: "Model"](model: M) -> M:
    """A model follows JAX's setting now, whatever that was when it was built."""
    if model.parts.rewards.dtype == default_float():
        return model

    def cast(leaf: Any) -> Any:
        if not is_float(leaf):
            return jnp.asarray(leaf)
        # A number that underflowed in either float stays subnormal.
        converted = jnp.where(is_subnormal(leaf), 0, leaf.astype(default_float()))
        return with_derivative(at_least_subnormal(converted, is_positive(leaf)), converted)

    kernel = jax.tree.map(cast, to_host(model.kernel))
    return model.of(cast_floats(model.parts, default_float())._replace(kernel=kernel), model.labels)


def split_over(model: Model, mesh: Mesh | None) -> Model:
    """A model for one call's solves, with the rows of its transitions spread over `mesh`."""
    if mesh is None:
        return model
    kernel: Any = Split.of(model.kernel, mesh)
    return model.of(model.parts._replace(kernel=kernel, payoffs=None), model.labels)
