"""A fixed policy's advantages as functions of γ, in NumPy's float64.

γ is given by its logit t = log(γ / (1 − γ)), which holds both ends of the axis precisely. The axes
are N logits, S states, C recurrent classes, and R = S·A pairs of a state and an action.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components
from scipy.special import expit

_ALMOST_NO_LEAK = 1e-120
"""A chance of stopping that makes every count of visits finite, and hardly moves their ratios."""
_VALUE_ROUNDING = 1e-13


class Samples(NamedTuple):
    advantages: Float[np.ndarray, "N R"]
    scales: Float[np.ndarray, "N R"]
    """The total size of each advantage's terms. It bounds the rounding, and is smooth in t."""
    sensitivities: Float[np.ndarray, "N R"]
    """How far an advantage can move, per relative change in every reward and probability."""


class Curves:
    """A = Δr + γ ΔP V, where Δ is an action's difference from the one that the policy takes.

    V grows like 1 / (1 − γ) and A need not, so V is split at the first visit to an anchor, one
    state in each recurrent class: V = (rewards until then) + (discounted arrival) · V(anchor).

    At a low γ, a step cost that both actions pay would hide a distant goal. So A is also summed by
    parts, from the changes d = Pr − r in the reward: A = Δr + γ (ΔP r + γ ΔP V_d) / (1 − γ).
    """

    def __init__(
        self,
        transitions: Float[np.ndarray, "S A S"],
        rewards: Float[np.ndarray, "S A"],
        actions: Int[np.ndarray, "S"],
    ) -> None:
        states = np.arange(len(actions))
        self.chain, self.paid = transitions[states, actions], rewards[states, actions]
        self.is_anchor = _anchors(self.chain)
        self.extra_moves, self.move_sizes = (
            table.reshape(rewards.size, -1) for table in _compare(transitions, self.chain[:, None])
        )
        self.extra_rewards, self.reward_sizes = map(np.ravel, _compare(rewards, self.paid[:, None]))
        # Here and below, a last axis of 2 holds a sum and the total size of its terms.
        steps = np.stack(_compare(self.paid, self.paid[:, None]), axis=-1)
        self.changes = (self.chain[:, None] @ steps)[:, 0]
        # ΔP sums to 0, so rewards may be measured from that of the likeliest next state.
        steps, shape = steps[self.chain.argmax(axis=1)], transitions.shape
        self.next_rewards = self.extra_moves.reshape(shape) @ steps[..., :1]
        self.next_sizes = self.move_sizes.reshape(shape) @ steps[..., 1:]

    def at(self, logits: Float[np.ndarray, "N"]) -> Samples:
        gamma, complement = expit(logits)[:, None, None], expit(-logits)[:, None, None]
        moves, is_free = gamma * self.chain, ~self.is_anchor
        inward = moves[:, :, self.is_anchor]
        leaks = complement + inward.sum(axis=2, keepdims=True)
        # Discounted visits before the first anchor: none if the walk starts on one.
        visits = (
            _visits(moves * np.outer(is_free, is_free), np.where(is_free[:, None], leaks, 1))
            * is_free[:, None]
        )
        anchors = np.flatnonzero(self.is_anchor)[:, None] == np.arange(len(is_free))
        arrivals = visits @ inward + anchors.T
        cycles = moves[:, self.is_anchor] @ visits + anchors
        occupancies = cycles / cycles.sum(axis=2, keepdims=True)

        paid = np.column_stack([self.paid, np.abs(self.paid), self.changes])
        early, rates = visits @ paid, occupancies @ paid
        shifts, shift_sizes = self._shifts(arrivals / complement, visits.sum(axis=2, keepdims=True))
        later = gamma * (self.extra_moves @ early[..., ::2] + shifts @ rates[..., ::2])
        sizes = gamma * (self.move_sizes @ early[..., 1::2] + shift_sizes @ rates[..., 1::2])
        odds = (gamma / complement)[..., 0]
        by_parts = odds * (self.next_rewards.ravel() + later[..., 1])
        by_parts_size = odds * (self.next_sizes.ravel() + sizes[..., 1])
        advantages, scales = _blend(later[..., 0], sizes[..., 0], by_parts, by_parts_size)

        values = early[..., :1] + arrivals @ rates[..., :1] / complement
        members = gamma.ravel(), values[..., 0], visits, shifts, occupancies
        sensitivities = np.stack(list(map(self._sensitivities, *members, strict=True)))
        # An error in every probability changes the weight of a path in proportion to its length.
        length = len(is_free) / complement[..., 0]
        sensitivities = length * np.minimum(sensitivities / length, by_parts_size)
        return Samples(
            self.extra_rewards + advantages,
            np.abs(self.extra_rewards) + scales,
            self.reward_sizes + sensitivities,
        )

    def _shifts(
        self, stays: Float[np.ndarray, "N S C"], delays: Float[np.ndarray, "N S 1"]
    ) -> tuple[Float[np.ndarray, "N R C"], Float[np.ndarray, "N R C"]]:
        """The discounted time that each action adds after each anchor, and its terms' size."""
        shifts, sizes = self.extra_moves @ stays, self.move_sizes @ stays
        # Near γ = 1 the likeliest class's terms cancel. No action changes the total time, so a
        # second formula for that class is minus the changes in the delay and in the other classes.
        is_main = np.arange(sizes.shape[2]) == sizes[-1].argmax(axis=1)[:, None]
        rest = -self.extra_moves @ delays - (shifts * ~is_main).sum(axis=2, keepdims=True)
        rest_size = self.move_sizes @ delays + (sizes * ~is_main).sum(axis=2, keepdims=True)
        blended, blended_sizes = _blend(shifts, sizes, rest, rest_size)
        return np.where(is_main, blended, shifts), np.where(is_main, blended_sizes, sizes)

    def _sensitivities(
        self,
        gamma: float,
        values: Float[np.ndarray, "S"],
        visits: Float[np.ndarray, "S S"],
        shifts: Float[np.ndarray, "R C"],
        occupancies: Float[np.ndarray, "C S"],
    ) -> Float[np.ndarray, "R"]:
        """At one γ: the effect of errors in the first step, and in each extra visit after it."""
        gaps = np.abs(values - values[:, None])
        gaps = gamma * np.where(gaps > _VALUE_ROUNDING * np.abs(values), gaps, 0)
        each_step = np.abs(self.paid) + (self.chain * gaps).sum(axis=1)
        first_step = self.move_sizes.reshape(len(values), -1, len(values)) @ gaps[..., None]
        extra_visits = self.extra_moves @ visits + shifts @ occupancies
        return first_step.ravel() + gamma * np.abs(extra_visits) @ each_step


def _blend(
    first: np.ndarray, first_size: np.ndarray, second: np.ndarray, second_size: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """One number from two formulas, favouring that with the smaller terms, and its terms' size.

    Unlike a choice between them, this is smooth in γ, so that a polynomial can still match it.
    """
    total = first_size + second_size + np.finfo(float).tiny
    weight, other_weight = second_size / total, first_size / total
    return weight * first + other_weight * second, weight * first_size + other_weight * second_size


def _compare(other: np.ndarray, own: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The difference, and the size of its terms. Equal numbers are taken to be exactly equal."""
    return other - own, np.where(other == own, 0, np.abs(other) + np.abs(own))


def _anchors(chain: Float[np.ndarray, "S S"]) -> Bool[np.ndarray, "S"]:
    """The most visited state of each recurrent class, so that the walk to it is short."""
    count, labels = connected_components(csr_array(chain > 0), connection="strong")
    can_leave = ((chain > 0) & (labels != labels[:, None])).any(axis=1)
    popularity = _visits(chain, np.full((len(chain), 1), _ALMOST_NO_LEAK)).sum(axis=0)
    closed = np.setdiff1d(np.arange(count), labels[can_leave])
    favourites = np.where(labels == closed[:, None], popularity, -1).argmax(axis=1)
    return np.isin(np.arange(len(chain)), favourites)


def _visits(
    moves: Float[np.ndarray, "*N S S"], leaks: Float[np.ndarray, "*N S 1"]
) -> Float[np.ndarray, "*N S S"]:
    """(I − moves)⁻¹, given what each row lacks of 1.

    Block elimination that never subtracts, as in the algorithm of Grassmann, Taksar and Heyman, so
    that even an entry of 1e-200 has all its digits. It is in NumPy, where a new size or batch costs
    no compilation.
    """
    if moves.shape[-1] == 1:
        return 1 / leaks
    head, tail = slice(moves.shape[-1] // 2), slice(moves.shape[-1] // 2, None)
    outward = moves[..., head, tail]
    in_head = _visits(
        moves[..., head, head], leaks[..., head, :] + outward.sum(axis=-1, keepdims=True)
    )
    detours, exits = moves[..., tail, head] @ in_head, in_head @ outward
    visits = np.empty_like(moves)
    visits[..., tail, tail] = in_tail = _visits(
        moves[..., tail, tail] + detours @ outward,
        leaks[..., tail, :] + detours @ leaks[..., head, :],
    )
    visits[..., tail, head] = returns = in_tail @ detours
    visits[..., head, tail] = exits @ in_tail
    visits[..., head, head] = in_head + exits @ returns
    return visits
