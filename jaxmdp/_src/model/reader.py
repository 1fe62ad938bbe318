"""Checking a model's arguments against each other, and putting them in one standard form."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmdp._src.kernels import Dense, Function, Table
from jaxmdp._src.kernels.storage import Storage
from jaxmdp._src.model.alignment import aligned
from jaxmdp._src.model.labels import Labels
from jaxmdp._src.model.parts import Parts
from jaxmdp._src.model.payoffs import TransitionRewards, is_per_transition, read_payoffs
from jaxmdp._src.model.states import read_distribution, read_terminal, uniform_start
from jaxmdp._src.model.structure import Sparse
from jaxmdp._src.model.tables import is_sparse_matrix
from jaxmdp._src.model.transitions import aligned_entries
from jaxmdp._src.support.arrays import (
    as_array,
    as_floats,
    default_float,
    is_traced,
    namespace,
    sum_rows,
    to_device,
    to_host,
)
from jaxmdp._src.support.checks import check_shape, poison, read_flags, require
from jaxmdp._src.support.derivatives import constant
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.probabilities import rounding, row_tolerance
from jaxmdp._src.support.types import Input, PerAction, PerState


@dataclass
class Reader:
    """Reads the other arguments of one constructor call, against its kernel."""

    kernel: Storage
    action_axis: int | None
    labels: Labels
    is_settled: bool = False
    """Whether the kernel comes from a model, so that its rows need no second pass."""
    _valid: Any = True

    def read(self, rewards: Input, initial: Input, terminal: Input, action_mask: Input) -> Parts:
        """A failed check raises if its input is concrete, and else makes every reward NaN."""
        num_states = self.kernel.shape[0]
        is_terminal, self._valid = read_terminal(terminal, num_states, self.labels)
        start = uniform_start(is_terminal)
        if initial is not None:
            start, is_distribution = read_distribution(initial, "initial", num_states, self.labels)
            self._valid &= is_distribution
        allowed, ends = self._allowed(action_mask, is_terminal), is_terminal[:, None]
        with np.errstate(invalid="ignore", over="ignore"):
            kernel, given_totals, sound = self._normalized(allowed, ends)
            totals = as_array(constant(given_totals), "transitions")
            expected, payoffs = self._rewards(rewards, totals, ends)
        xp, prizes = namespace(expected, allowed, ends), None
        if self.labels.terminal_rewards == "on_arrival" and payoffs is None:
            self._check_prizes(prizes := xp.where(ends, expected, 0))
        if self.labels.terminal_rewards is not None:
            expected = xp.where(ends, 0, expected)

        playable = allowed & (expected != -np.inf)
        is_stuck = sum_rows(playable) == 0
        # Every state keeps a legal action, so that every state has a policy.
        legal = playable | is_stuck[:, None] & (allowed | ends | (sum_rows(allowed) == 0)[:, None])
        # An MRP has no action for −inf to mask, so in a terminal state it is a reward to refuse.
        expected = xp.where(playable | ends & (self.action_axis is None), expected, 0)
        self._check_rows(totals, sound, ends, playable)
        self._check_rewards(expected, ends)
        expected = poison(xp.where(ends, 0, expected), self._valid)
        if is_traced(given_totals):
            # This adds 0. If a bad row was replaced, it makes the gradient in P NaN and not 0.
            zero = (jnp.nan_to_num(given_totals) - jnp.nan_to_num(totals)).sum()
            zero *= jnp.where(self._valid, 0, jnp.nan).astype(zero.dtype)
            expected, start = expected + zero, start + zero

        flags = is_terminal, legal, np.array(initial is None), is_stuck & ~is_terminal
        masks: list[Any] = [flag.astype(default_float()) for flag in flags]
        parts = to_device(Parts(kernel, expected, payoffs, start, *masks))
        if prizes is None:
            return parts
        rewards, own_rewards = _with_arrivals(parts, to_device(prizes[:, 0]))
        return parts._replace(rewards=rewards, own_rewards=own_rewards)

    def _require(self, holds: Any, complaint: Callable[..., str], about: Any = None) -> None:
        self._valid &= require(holds, complaint, about)

    def _place(self, state: int, action: int) -> str:
        place = self.labels.state(state)
        return place if self.action_axis is None else f"{place}, {self.labels.action(action)}"

    def _normalized(self, allowed: Any, ends: Any) -> tuple[Storage, Any, Any]:
        """The kernel with rows that sum to 1, their given sums, and which were distributions."""
        if self.is_settled:
            return self.kernel, np.ones(self.kernel.shape), np.ones(self.kernel.shape, bool)
        self.kernel = self.kernel.cleaned()
        if isinstance(self.kernel, Function):
            self.kernel = replace(self.kernel, live=(allowed & ~ends).astype(default_float()))
        given_totals, sound = (as_array(part, "transitions") for part in self.kernel.audit())
        totals = as_array(constant(given_totals), "transitions")
        error, width = abs(totals - 1), self.kernel.width
        # Counting entries takes a pass, which only a row that is nearly right is worth.
        is_close = (error > rounding(width)) & (error <= row_tolerance(width, np.inf))
        lengths = self.kernel.row_lengths() if is_traced(error) or is_close.any() else 0
        sound = sound & (error <= row_tolerance(width, as_array(lengths, "transitions")))
        # The mask is left out of this: it depends on the rewards, which a vmap may be batching.
        return self.kernel.settle(totals, sound & ~ends), given_totals, sound

    def _rewards(self, rewards: Input, totals: Any, ends: Any) -> tuple[Any, Any]:
        """The expected reward of each state and action, and that of each transition if given."""
        if isinstance(rewards, TransitionRewards):
            payoffs = rewards.payoffs
        else:
            rewards = aligned_entries(rewards, "rewards", self.labels, self.action_axis, "S", "SA")
            if not (is_sparse_matrix(rewards) or isinstance(rewards, Sparse)):
                rewards = as_floats(rewards, "rewards")
            if not is_per_transition(rewards, self.action_axis):
                return self._for_each_action(rewards), None
            payoffs = read_payoffs(rewards, to_host(self.kernel), self.action_axis)
            # JAX may share a NumPy array's memory, which its owner can still change.
            payoffs = jax.tree.map(lambda table: table.copy(), payoffs)
        means = as_array(to_host(self.kernel).mean_reward(payoffs), "rewards")
        xp = namespace(means, totals, ends)
        means = means / xp.where(totals > 0, totals, 1)
        return xp.where(ends & ~xp.isfinite(totals), 0, means), payoffs

    def _for_each_action(self, rewards: Any) -> Any:
        shape = self.kernel.shape
        hint = "Rewards with two axes are (S, A), whatever action_axis is." * (rewards.ndim == 2)
        check_shape(
            rewards, "rewards", shape[:1], shape[: 1 + (self.action_axis is not None)], hint=hint
        )
        return namespace(rewards).broadcast_to(rewards.reshape(shape[0], -1), shape)

    def _allowed(self, action_mask: Input, is_terminal: Any) -> Any:
        if action_mask is None:
            return np.ones(self.kernel.shape, bool)
        action_mask = aligned(action_mask, "action_mask", self.labels, "SA")
        allowed, is_binary = read_flags(action_mask, "action_mask")
        check_shape(allowed, "action_mask", self.kernel.shape)
        self._valid &= is_binary
        self._require(
            (sum_rows(allowed) > 0) | is_terminal,
            lambda s: (
                f"There is no legal action in {self.labels.state(s)}. If episodes end there at no "
                "cost, mark it terminal. If it is a dead end to avoid at any cost, allow an action "
                "and give that a reward of -inf."
            ),
        )
        return allowed

    def _check_rows(self, totals: Any, sound: Any, ends: Any, playable: Any) -> None:
        def complain(state: int, action: int) -> str:
            fault = self.kernel.fault(state, action)
            if fault is None:
                fault = f"sum to {totals[state, action]:.10g}, not 1. "
                if self._columns_sum_to_one():
                    fault += "The columns do: transpose it, so that the next state is the last axis"
                elif totals[state, action] == 0:
                    fault += "Give it a successor, mark the state terminal"
                    fault += ", or mask the action" * (self.action_axis is not None)
                else:
                    fault += "Divide the row by its sum"
            return f"The transitions from {self._place(state, action)} {fault}."

        if is_traced(sound) or not sound.all():
            self._require(sound | ends | ~playable, complain, self.kernel)

    def _columns_sum_to_one(self) -> bool:
        kernel = to_host(self.kernel)
        if is_traced(kernel) or not isinstance(kernel, Dense | Table):
            return False
        num_states, num_actions = kernel.shape
        if isinstance(kernel, Dense):
            sums = kernel.probabilities.sum(axis=0)
        else:
            rows, next_states, probabilities = kernel.entries()
            columns = next_states.clip(0, num_states - 1) * num_actions + rows % num_actions
            sums = np.bincount(columns, probabilities, num_states * num_actions)
        return np.allclose(sums, 1, rtol=0, atol=row_tolerance(num_states, num_states))

    def _check_prizes(self, prizes: Any) -> None:
        self._require(
            (prizes == prizes[:, :1]) & (abs(prizes) <= float(np.finfo(default_float()).max)),
            lambda s, _: (
                f"To be paid on arrival, the reward of {self.labels.state(s)} must be one finite "
                f"number for all actions, not {prizes[s]}. Give rewards r[s], or pass "
                'terminal_rewards="ignore".'
            ),
            prizes,
        )

    def _check_rewards(self, rewards: Any, ends: Any) -> None:
        dtype = default_float()
        self._require(
            abs(rewards) <= float(np.finfo(dtype).max),
            lambda s, a: (
                f"rewards must be finite in {dtype}, but it is {rewards[s, a]} "
                f"at {self._place(s, a)}."
            ),
            rewards,
        )
        self._require(
            ~ends | (rewards == 0),
            lambda s, a: (
                f"rewards is {rewards[s, a]:g} at {self._place(s, a)}, but that state is "
                "terminal, so it pays nothing. To pay on arrival, pass terminal_rewards="
                '"on_arrival", and to drop the reward, "ignore". '
                "To pay at every step for ever, leave it out of terminal."
            ),
            rewards,
        )


@entry_point
def _with_arrivals(parts: Parts, prizes: PerState) -> tuple[PerAction, PerAction]:
    """`rewards` and `own_rewards`, when arriving in a terminal state pays its prize."""
    moves = (parts.legal > 0) & (parts.terminal + parts.dead_ends == 0)[:, None]
    expected = parts.rewards + jnp.where(moves, parts.kernel.expect(prizes), 0)
    return expected, parts.rewards + prizes[:, None]
