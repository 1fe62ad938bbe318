"""Markov reward and decision processes."""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from jaxmdp._src.kernels import Function, Split, Step, Storage
from jaxmdp._src.model import listing, sources
from jaxmdp._src.model.alignment import aligned, check_one_order
from jaxmdp._src.model.editing import ARRAYS, edit
from jaxmdp._src.model.labels import Labels, plain
from jaxmdp._src.model.parts import Parts, Reader, read_distribution
from jaxmdp._src.model.transitions import (
    Sparse,
    TransitionRewards,
    export_transitions,
    from_jax_sparse,
    is_sparse_matrix,
    read_labelled,
)
from jaxmdp._src.support.arrays import (
    as_array,
    cast_floats,
    default_float,
    is_float,
    is_traced,
    to_host,
)
from jaxmdp._src.support.checks import check_fits
from jaxmdp._src.support.derivatives import with_derivative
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

    def _build(
        self, transitions: Input, action_axis: int | None, names: dict, *given: Input
    ) -> None:
        kernel, labels = read_labelled(transitions, action_axis, Labels(), names)
        if action_axis == 0 and kernel.shape[0] == kernel.shape[1]:
            labels = replace(labels, has_two_layouts=True)
        check_one_order(labels, dict(zip(ARRAYS, (transitions, *given), strict=True)))
        vars(self).update(parts=Reader(kernel, action_axis, labels).read(*given), labels=labels)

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
        return jnp.isfinite(self.parts.rewards).all()

    @cached_property
    def may_underflow(self) -> bool:
        """False only if it is known, without tracing, that no transition underflowed."""
        if is_traced(self.kernel) or isinstance(self.kernel, Function):
            return self.parts.rewards.dtype == np.float32
        leaves = filter(is_float, jax.tree.leaves(to_host(self.kernel)))
        return any(is_subnormal(leaf).any() for leaf in leaves)

    def read_start(self, start: Input, name: str) -> tuple[PerState, Any]:
        """A state or a distribution as a distribution, and whether it is a valid one."""
        return read_distribution(start, name, self.num_states, self.labels)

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
        known = [
            "transitions",
            "rewards",
            "initial",
            "terminal",
            "terminal_rewards",
            "state_labels",
        ]
        known += ["action_mask", "action_axis", "action_labels", "time_limit"] * self.has_actions
        if unknown := sorted(changes.keys() - known):
            raise TypeError(f"replace got {unknown[0]!r}, but it takes only {', '.join(known)}.")
        check_model(self)
        has_axes = "transitions" in changes or _is_per_transition(changes.get("rewards", 0))
        if self.labels.has_two_layouts and has_axes and "action_axis" not in changes:
            raise ValueError(
                "This model was built with action_axis=0 and has as many actions as states, so "
                "new arrays could be either way round. Pass action_axis again."
            )
        axis = _read_action_axis(changes.get("action_axis", 1)) if self.has_actions else None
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


class MRP(Model):
    """A Markov reward process: V = r + γ P V. It is an immutable pytree.

    Args:
        transitions: P[s, s'], as an array, a `Sparse`, or a SciPy or JAX sparse matrix. Each row
            must sum to 1, up to float32 rounding or printing to six decimals.
        rewards: r[s], paid in the current state, or r[s, s']. −inf makes a state a dead end.
        initial: a state's index or label, a distribution, or a dict from labels to probabilities.
            By default, uniform over the states that are not terminal.
        terminal: a boolean mask, a list of indices or labels, or a dict from labels to booleans.
            These states are absorbing and pay nothing.
        terminal_rewards: what becomes of a reward in a terminal state, which by default is refused.
            "on_arrival" adds it to each transition into that state, and "ignore" drops it. Rewards
            for each transition already pay on arrival, so both drop those out of the state.
        state_labels: names for errors, tables and plots. Labelled arrays are read by them.

    Raises:
        ValueError: if shapes or labels disagree, a row is not a distribution, a reward is NaN or
            +inf, or a terminal state has a reward. Bad traced values make every result NaN instead.
        TypeError: if an argument does not hold the right kind of numbers.

    Example:
        >>> MRP([[0.75, 0.25], [0.25, 0.75]], [1, 3])
        MRP(2 states, dense; rewards [1, 3])
    """

    has_actions = False

    def __init__(
        self,
        transitions: Input,
        rewards: Input,
        *,
        initial: Input = None,
        terminal: Input = None,
        terminal_rewards: str | None = None,
        state_labels: Iterable[Hashable] | None = None,
    ) -> None:
        names = {"state_labels": state_labels, "terminal_rewards": terminal_rewards}
        self._build(transitions, None, names, rewards, initial, terminal, None)


class MDP(Model):
    """A Markov decision process: Q(s, a) = r(s, a) + γ Σ_s' P(s' | s, a) V(s').

    It is an immutable pytree. γ and the policy are arguments of the functions that use it.

    Args:
        transitions: P[s, a, s'], as an array, a `Sparse`, a SciPy or JAX sparse array of that shape
            or of shape (S·A, S), or a list with one sparse (S, S) matrix for each action. Each row
            must sum to 1, up to float32 rounding or printing to six decimals.
        rewards: r[s], r[s, a] or r[s, a, s']. A reward of −inf masks its action. If that leaves a
            state no action, the state is a dead end, which is worth −inf.
        initial: a state's index or label, a distribution, or a dict from labels to probabilities.
            By default, uniform over the states that are not terminal.
        terminal: a boolean mask, a list of indices or labels, or a dict from labels to booleans.
            These states are absorbing and pay nothing.
        terminal_rewards: what becomes of a reward in a terminal state, which by default is refused.
            "on_arrival" adds it to each transition into that state, and "ignore" drops it. Rewards
            for each transition already pay on arrival, so both drop those out of the state.
        action_mask: (S, A), True where an action is legal.
        action_axis: 0 if transitions and three-axis rewards are indexed [a, s, s'].
        state_labels: names for errors, tables and plots. Labelled arrays are read by them.
        action_labels: the same for actions.
        time_limit: where `trajectories` cuts episodes off. Elsewhere, pass it as `horizon`.

    Raises:
        ValueError: if shapes or labels disagree, a row is not a distribution, a reward is NaN or
            +inf, a terminal state has a reward, or `action_mask` leaves another state no action.
            Bad traced values make every result NaN instead.
        TypeError: if an argument does not hold the right kind of numbers.

    Example:
        >>> MDP([[[1, 0], [0, 1]], [[1, 0], [0, 1]]], [[1, 2], [0, 3]])
        MDP(2 states, 2 actions, dense; rewards [[1, 2], [0, 3]])
    """

    has_actions = True

    def __init__(
        self,
        transitions: Input,
        rewards: Input,
        *,
        initial: Input = None,
        terminal: Input = None,
        terminal_rewards: str | None = None,
        action_mask: Input = None,
        action_axis: int = 1,
        state_labels: Iterable[Hashable] | None = None,
        action_labels: Iterable[Hashable] | None = None,
        time_limit: int | None = None,
    ) -> None:
        labels = {
            "state_labels": state_labels,
            "action_labels": action_labels,
            "time_limit": time_limit,
            "terminal_rewards": terminal_rewards,
        }
        axis = _read_action_axis(action_axis)
        self._build(transitions, axis, labels, rewards, initial, terminal, action_mask)

    @classmethod
    def from_function(
        cls,
        step: Step,
        num_states: int,
        num_actions: int,
        num_outcomes: int,
        *,
        params: PyTree = None,
        tabulate: bool | None = None,
        **options: Input,
    ) -> Self:
        """A model of `step(params, state, action, outcome) -> next_state, probability, reward`.

        Args:
            step: maps scalars to scalars in JAX. It may return NaN for a masked action.
            num_states: S.
            num_actions: A.
            num_outcomes: how many outcomes each state and action has. Their probabilities sum to 1.
            params: any pytree, such as a dict or an Equinox module. The model is differentiable
                in it.
            tabulate: whether to store the outcomes, or to compute them in blocks at each use. By
                default they are stored if there are at most 2²⁵ in all.
            **options: keyword arguments of `MDP`.

        Returns:
            The model, which keeps `step` as it is now, with whatever globals it reads.

        Raises:
            ValueError: as `MDP` does, or if `step` does not return three scalars.
            TypeError: if the next state is not an integer.

        Example:
            >>> def step(slip, state, action, outcome):
            ...     moved = (state + action * outcome) % 3
            ...     return moved, jnp.where(outcome == 1, 1 - slip, slip), state == 2
            >>> MDP.from_function(step, 3, 2, 2, params=0.1).num_states
            3
        """
        step, params = sources.separate_static(step, params)
        kernel = sources.read_function(step, (num_states, num_actions, num_outcomes), params)
        is_tabulated = sources.should_tabulate(kernel, tabulate)
        model = cls(kernel, TransitionRewards(()), **options)
        if not is_tabulated:
            return model
        table, payoffs = sources.tabulate(model.kernel)
        return cls.of(model.parts._replace(kernel=table, payoffs=payoffs), model.labels)

    @classmethod
    def from_pairs(
        cls, states: Input, actions: Input, transitions: Input, rewards: Input, **options: Input
    ) -> Self:
        """A sparse model from a list of L legal state-action pairs, as QuantEcon holds them.

        Args:
            states: (L,), the index of each pair's state.
            actions: (L,), the index of its action.
            transitions: (L, S), an array or a sparse matrix with a row for each pair.
            rewards: (L,).
            **options: keyword arguments of `MDP`.

        Returns:
            The model, in which the pairs that are not listed are masked.

        Raises:
            ValueError: as `MDP` does, if a pair is listed twice, or if a state that is not
                terminal has none.

        Example:
            >>> MDP.from_pairs([0, 0, 1], [0, 1, 0], [[0.5, 0.5], [0, 1], [0, 1]], [5, 10, -1])
            MDP(2 states, 2 actions, sparse of width 2, 1 masked; rewards [[5, 10], [-1, 0]])
        """
        if options.get("state_labels") is not None:
            options["state_labels"] = tuple(map(plain, options["state_labels"]))
        labels = Labels(options.get("state_labels"))
        rows = {"states": states, "actions": actions, "rewards": rewards}
        check_one_order(labels, rows | {"transitions": transitions})
        transitions = aligned(
            from_jax_sparse(transitions, "transitions"), "transitions", labels, ".S"
        )
        kernel, rewards, is_listed = sources.read_pairs(states, actions, transitions, rewards)
        if (mask := options.pop("action_mask", None)) is None:
            return cls(kernel, rewards, action_mask=is_listed, **options)
        model = cls(kernel, rewards, action_mask=mask, **options)
        return model.replace(action_mask=model.action_mask & is_listed)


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


def _is_per_transition(rewards: Input) -> bool:
    return (
        isinstance(rewards, Sparse)
        or is_sparse_matrix(rewards)
        or as_array(rewards, "rewards").ndim == 3
    )


def _read_action_axis(action_axis: int) -> int:
    if action_axis not in (0, 1):
        raise ValueError(f"action_axis must be 0 or 1, not {action_axis!r}.")
    return action_axis
