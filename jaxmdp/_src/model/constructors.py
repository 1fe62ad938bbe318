"""`MRP` and `MDP`: the ways to build a model."""

from collections.abc import Hashable, Iterable
from typing import Self

from jaxtyping import PyTree

from jaxmdp._src.kernels import Step
from jaxmdp._src.model import sources
from jaxmdp._src.model.alignment import aligned, check_one_order
from jaxmdp._src.model.labels import Labels, plain
from jaxmdp._src.model.payoffs import TransitionRewards
from jaxmdp._src.model.process import Model
from jaxmdp._src.model.tables import from_jax_sparse
from jaxmdp._src.support.types import Input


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
        self._build(locals())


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
        self._build(locals())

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
            >>> import jax.numpy as jnp
            >>> def step(slip, state, action, outcome):
            ...     moved = (state + action * outcome) % 3
            ...     return moved, jnp.where(outcome == 1, 1 - slip, slip), state == 2
            >>> MDP.from_function(step, 3, 2, 2, params=0.1).num_states
            3
        """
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
