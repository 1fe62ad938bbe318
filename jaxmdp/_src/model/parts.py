"""Checking a model's parts against each other, and putting them in one standard form."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmdp._src.kernels import Dense, Function, Storage, Table
from jaxmdp._src.model.alignment import aligned, has_axes
from jaxmdp._src.model.labels import Labels
from jaxmdp._src.model.lookup import start_by_index, terminal_by_index
from jaxmdp._src.model.transitions import (
    Sparse,
    TransitionRewards,
    aligned_entries,
    is_sparse_matrix,
    read_payoffs,
)
from jaxmdp._src.support.arrays import (
    as_array,
    as_floats,
    default_float,
    is_integer,
    is_traced,
    namespace,
    sum_rows,
    to_device,
    to_host,
)
from jaxmdp._src.support.checks import check_shape, poison, require
from jaxmdp._src.support.derivatives import constant
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.probabilities import (
    clip_rounding,
    policy_tolerance,
    rounding,
    row_tolerance,
)
from jaxmdp._src.support.types import Input, PerAction, PerState, Scalar


class Parts(NamedTuple):
    """The arrays of a model. Masks are floats, so that `jax.grad` accepts a whole dense model."""

    kernel: Storage
    rewards: PerAction
    """Expected rewards: 0 where masked or terminal, and all NaN if traced input was bad."""
    payoffs: Any
    """The reward of each transition, where the model gave one."""
    initial: PerState
    terminal: PerState
    legal: PerAction
    has_default_start: Scalar
    dead_ends: PerState
    """1 in a state whose every reward is −inf. Its `rewards` are held as 0."""
    own_rewards: PerAction | None = None
    """If terminal states pay on arrival: what each state pays itself, which `rewards` combines."""

    def given_rewards(self, table: PerAction | None = None) -> PerAction:
        """`rewards`, or another `table` of them, with −inf in the dead ends."""
        table = self.rewards if table is None else table
        xp = np if isinstance(self.dead_ends, np.ndarray) and not is_traced(table) else jnp
        return xp.where(self.dead_ends[..., None] > 0, table - np.inf, table)

    def paid_on_arrival(self, states: Any, actions: Any, next_states: Any) -> Any:
        """r(s, a, s') of a model that has `own_rewards`."""
        assert self.own_rewards is not None
        prize = jnp.where(self.terminal[next_states] > 0, self.own_rewards[next_states, 0], 0)
        return self.own_rewards[states, actions] + prize


@dataclass
class Reader:
    """Reads the other arguments of one constructor call, against its kernel."""

    kernel: Storage
    action_axis: int | None
    labels: Labels
    is_settled: bool = False
    """Whether the kernel comes from a model, so that its rows need no second pass."""

    def read(self, rewards: Input, initial: Input, terminal: Input, action_mask: Input) -> Parts:
        is_terminal, terminal_ok = self._terminal(terminal)
        start, initial_ok = uniform_start(is_terminal), True
        if initial is not None:
            start, initial_ok = read_distribution(initial, "initial", len(start), self.labels)
        allowed, mask_ok = self._allowed(action_mask, is_terminal)
        given = self.kernel if self.is_settled else self.kernel.cleaned()
        if isinstance(given, Function) and not self.is_settled:
            given = replace(given, live=(allowed & ~is_terminal[:, None]).astype(default_float()))
        self.kernel = given
        with np.errstate(invalid="ignore", over="ignore"):
            kernel, given_totals, sound = self._rows(is_terminal)
            totals = as_array(constant(given_totals), "transitions")
            expected, payoffs = self._rewards(rewards, totals, is_terminal)
        xp = namespace(expected, allowed, is_terminal)
        prizes, prizes_ok = None, True
        if self.labels.terminal_rewards == "on_arrival" and payoffs is None:
            prizes = xp.where(is_terminal[:, None], expected, 0)
            prizes_ok = self._check_prizes(prizes)
        if self.labels.terminal_rewards is not None:
            expected = xp.where(is_terminal[:, None], 0, expected)
        playable = allowed & (expected != -np.inf)
        is_stuck = sum_rows(playable) == 0
        # Every state keeps a legal action, so that every state has a policy.
        is_free = is_terminal | (sum_rows(allowed) == 0)
        legal = playable | (is_stuck[:, None] & (allowed | is_free[:, None]))
        # An MRP has no action for −inf to mask, so in a terminal state it is a reward to refuse.
        is_paid = playable | (is_terminal[:, None] & (self.action_axis is None))
        expected = xp.where(is_paid, expected, 0)
        rows_ok = self._check_rows(totals, sound, is_terminal, playable)
        valid = (
            terminal_ok
            & initial_ok
            & mask_ok
            & rows_ok
            & prizes_ok
            & self._check_rewards(expected, is_terminal)
        )
        expected = poison(xp.where(is_terminal[:, None], 0, expected), valid)
        if is_traced(given_totals):
            # A bad row was replaced, which would leave it a plausible gradient of zero.
            tie = (jnp.nan_to_num(given_totals) - jnp.nan_to_num(totals)).sum()
            tie *= jnp.where(valid, 0, jnp.nan).astype(tie.dtype)
            expected, start = expected + tie, start + tie
        is_dead = is_stuck & ~is_terminal
        flags = is_terminal, legal, np.array(initial is None), is_dead
        masks: list[Any] = [flag.astype(default_float()) for flag in flags]
        parts = to_device(Parts(kernel, expected, payoffs, start, *masks))
        if prizes is None:
            return parts
        rewards, own_rewards = _with_arrivals(parts, to_device(prizes[:, 0]))
        return parts._replace(rewards=rewards, own_rewards=own_rewards)

    def _place(self, state: int, action: int) -> str:
        place = self.labels.state(state)
        return place if self.action_axis is None else f"{place}, {self.labels.action(action)}"

    def _terminal(self, terminal: Input) -> tuple[Any, Any]:
        num_states = self.kernel.shape[0]
        if terminal is None:
            return np.zeros(num_states, bool), True
        terminal = terminal_by_index(terminal, num_states, self.labels)
        given = as_array(terminal, "terminal")
        if given.dtype == bool:
            check_shape(given, "A terminal mask", (num_states,))
            return as_array(aligned(terminal, "terminal", self.labels, "S"), "terminal"), True
        if has_axes(terminal) and given.shape == (num_states,):
            raise TypeError(
                f"terminal is a Series of {given.dtype} with an entry for every state. If it is a "
                "mask, make it boolean with .astype(bool). If it lists states, pass .tolist()."
            )
        if given.ndim > 1 or (given.size and not is_integer(given)):
            raise TypeError(
                "terminal must be a boolean mask or a list of state indices, "
                f"not {given.dtype} of shape {given.shape}."
            )
        xp, indices = namespace(given), given.ravel().astype(int)
        in_range = require(
            (indices >= 0) & (indices < num_states),
            lambda i: (
                f"terminal lists state {indices[i]}, but states run from 0 to {num_states - 1}."
            ),
        )
        counts = (
            np.bincount(indices, minlength=num_states)
            if xp is np
            else xp.bincount(indices, length=num_states)
        )
        distinct = require(
            counts <= 1,
            lambda s: f"terminal lists state {s} more than once. If it is a mask, make it boolean.",
        )
        return counts > 0, in_range & distinct

    def _rows(self, is_terminal: Any) -> tuple[Storage, Any, Any]:
        """The settled kernel, the sums of the given rows, and which of those are distributions."""
        if self.is_settled:
            return self.kernel, np.ones(self.kernel.shape), np.ones(self.kernel.shape, bool)
        given_totals, sound = (as_array(part, "transitions") for part in self.kernel.audit())
        totals = as_array(constant(given_totals), "transitions")
        error, width = abs(totals - 1), self.kernel.width
        # Counting entries takes a pass, which only a row that is nearly right is worth.
        is_close = (error > rounding(width)) & (error <= row_tolerance(width, np.inf))
        lengths = self.kernel.row_lengths() if is_traced(error) or is_close.any() else 0
        sound = sound & (error <= row_tolerance(width, as_array(lengths, "transitions")))
        # The mask is left out of this: it depends on the rewards, which a vmap may be batching.
        return self.kernel.settle(totals, sound & ~is_terminal[:, None]), given_totals, sound

    def _rewards(self, rewards: Input, totals: Any, is_terminal: Any) -> tuple[Any, Any]:
        num_states = self.kernel.shape[0]
        if isinstance(rewards, TransitionRewards):
            payoffs = rewards.payoffs
        else:
            rewards = aligned_entries(rewards, "rewards", self.labels, self.action_axis, "S", "SA")
            is_sparse = is_sparse_matrix(rewards) or isinstance(rewards, Sparse)
            given = rewards if is_sparse else as_floats(rewards, "rewards")
            if not is_sparse and given.ndim < (2 if self.action_axis is None else 3):
                shapes = [(num_states,), self.kernel.shape][: 1 if self.action_axis is None else 2]
                hint = (
                    "Rewards with two axes are (S, A), whatever action_axis is."
                    if len(shapes) == given.ndim == 2
                    else ""
                )
                check_shape(given, "rewards", *shapes, hint=hint)
                return namespace(given).broadcast_to(
                    given.reshape(num_states, -1), self.kernel.shape
                ), None
            payoffs = read_payoffs(given, to_host(self.kernel), self.action_axis)
            # JAX may share a NumPy array's memory, which its owner can still change.
            payoffs = jax.tree.map(lambda table: table.copy(), payoffs)
        means = as_array(to_host(self.kernel).mean_reward(payoffs), "rewards")
        xp = namespace(means, totals, is_terminal)
        means = means / xp.where(totals > 0, totals, 1)
        means = xp.where(is_terminal[:, None] & ~xp.isfinite(totals), 0, means)
        return means, payoffs

    def _allowed(self, action_mask: Input, is_terminal: Any) -> tuple[Any, Any]:
        if action_mask is None:
            return np.ones(self.kernel.shape, bool), True
        action_mask = aligned(action_mask, "action_mask", self.labels, "SA")
        allowed, is_binary = read_flags(action_mask, "action_mask")
        check_shape(allowed, "action_mask", self.kernel.shape)
        return allowed, is_binary & require(
            (sum_rows(allowed) > 0) | is_terminal,
            lambda s: (
                f"There is no legal action in {self.labels.state(s)}. If episodes end there at no "
                "cost, mark it terminal. If it is a dead end to avoid at any cost, allow an action "
                "and give that a reward of -inf."
            ),
        )

    def _check_rows(self, totals: Any, sound: Any, is_terminal: Any, legal: Any) -> Any:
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

        if not is_traced(sound) and sound.all():
            return True
        return require(sound | is_terminal[:, None] | ~legal, complain, self.kernel)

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

    def _check_prizes(self, prizes: Any) -> Any:
        return require(
            (prizes == prizes[:, :1]) & (abs(prizes) <= float(np.finfo(default_float()).max)),
            lambda s, _: (
                f"To be paid on arrival, the reward of {self.labels.state(s)} must be one finite "
                f"number for all actions, not {prizes[s]}. Give rewards r[s], or pass "
                'terminal_rewards="ignore".'
            ),
            prizes,
        )

    def _check_rewards(self, rewards: Any, is_terminal: Any) -> Any:
        dtype = default_float()
        return require(
            abs(rewards) <= float(np.finfo(dtype).max),
            lambda s, a: (
                f"rewards must be finite in {dtype}, but it is {rewards[s, a]} "
                f"at {self._place(s, a)}."
            ),
            rewards,
        ) & require(
            ~is_terminal[:, None] | (rewards == 0),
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


def read_distribution(data: Input, name: str, num_states: int, labels: Labels) -> tuple[Any, Any]:
    """A state or a distribution as a distribution, and whether it is a valid one."""
    given = as_array(
        aligned(start_by_index(data, name, num_states, labels), name, labels, "S"), name
    )
    if given.ndim == 0 and is_integer(given):
        return (given == np.arange(num_states)).astype(default_float()), require(
            (given >= 0) & (given < num_states),
            lambda: f"{name} is state {given}, but states run from 0 to {num_states - 1}.",
        )
    check_shape(given, name, (num_states,), hint="Give a distribution or an integer state.")
    start = clip_rounding(as_floats(given, name), num_states)
    total = constant(start.sum())
    valid = require(
        start >= 0,
        lambda s: (
            f"{name} gives {labels.state(s)} the probability {start[s]}. "
            "It must not be negative or NaN."
        ),
        start,
    ) & require(
        abs(total - 1) <= policy_tolerance(num_states, given.dtype),
        lambda: f"{name} sums to {total:.10g}, not 1. Divide it by its sum.",
    )
    return start / total, valid


def uniform_start(is_terminal: Any) -> Any:
    """Uniform over the states that are not terminal, if there are any."""
    weights = (~is_terminal | is_terminal.all()).astype(
        default_float() if is_traced(is_terminal) else float
    )
    return weights / weights.sum()


def read_flags(flags: Input, name: str) -> tuple[Any, Any]:
    """Booleans, which may be written as 0 and 1, and whether they were."""
    given = as_array(flags, name)
    if given.dtype == bool:
        return given, True
    return given != 0, require(
        (given == 0) | (given == 1),
        lambda *index: f"{name} must hold booleans, but {name}{list(index)} is {given[index]}.",
    )
