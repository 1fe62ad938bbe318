"""The optimal policy along the whole γ axis."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from scipy.special import expit

from jaxmdp._src.bellman.dead_ends import avoiding_dead_ends
from jaxmdp._src.bellman.problem import numerical_failure
from jaxmdp._src.discount_path.advantage_curves import Curves
from jaxmdp._src.discount_path.panel import Panel
from jaxmdp._src.model import MDP
from jaxmdp._src.model.listing import dense_transitions
from jaxmdp._src.model.process import check_model, in_default_float
from jaxmdp._src.support.arrays import as_floats, default_float, is_traced, to_device
from jaxmdp._src.support.checks import ConvergenceError, check_shape
from jaxmdp._src.support.staging import progress_bar
from jaxmdp._src.support.summary import result

MAX_STATES = 512
MAX_ENTRIES = 2**22
"""Of the dense transitions, S·A·S."""

_FIRST_LOGIT, _LAST_LOGIT = -70.0, 230.0
"""γ runs from 1e-30, or lower if two rewards are very close, to 1 − 1e-99."""
_NARROWEST, _WIDEST = 2.0**-10, 32.0
"""The widths of a panel, in logits."""
_SWITCHES_PER_PAIR = 100
"""More switches than this for each state and action mean that rounding has made a cycle."""


@result(breakpoints=None, policies="S A", actions="S")
class DiscountPath(NamedTuple):
    """Policy k is optimal from breakpoint k − 1, or 0, up to breakpoint k, or 1.

    Attributes:
        breakpoints: (K,) increasing gammas. Always NumPy float64, to hold those close to 1.
        policies: (K + 1, S, A) one-hot probabilities. The last policy is Blackwell optimal.
        actions: (K + 1, S) the same policies as integers.

    Example:
        >>> import jaxmdp as jm
        >>> jm.discount_path(jm.MDP([[[1.0]] * 2], [[1, 3]])).actions.tolist()
        [[1]]
    """

    breakpoints: Float[np.ndarray, "K"]
    policies: Float[Array, "K+1 S A"]
    actions: Int[Array, "K+1 S"]


class _Piece(NamedTuple):
    """A stretch of logits on which one policy is optimal."""

    start: float
    actions: Int[np.ndarray, "S"]
    ties: Bool[np.ndarray, "S A"]
    """The actions that are optimal all along it."""


def discount_path(mdp: MDP, *, tol: float | None = None) -> DiscountPath:
    """Every γ in (0, 1) at which the optimal policy changes, and the policy on each interval.

    A breakpoint is a root of an advantage Q(s, a) − V(s), and is reported only if no one policy is
    optimal on both sides of it. No policy risks a dead end where that can be avoided.

    Args:
        mdp: a model of at most 512 states and 2²² entries of P, which is formed densely.
        tol: the relative error of the model's rewards and probabilities. Actions that such errors
            could make equal count as tied. The default is the rounding of JAX's float.

    Returns:
        A `DiscountPath`.

    Raises:
        TypeError: under `jit`, `vmap` or `grad`, or if the model has no actions.
        ValueError: if the model is too large, or `tol` is not in [0, 1).
        ConvergenceError: if rounding hides which action is best.

    Example:
        >>> import jaxmdp as jm
        >>> transitions = [[[0.5, 0.5], [0, 1]], [[0, 1], [0, 1]]]
        >>> path = jm.discount_path(jm.MDP(transitions, [[5, 10], [-1, -1]]))
        >>> path.breakpoints.round(9).tolist(), path.actions.tolist()  # 10 / 11
        ([0.909090909], [[1, 0], [0, 0]])
    """
    check_model(mdp, needs_actions=True)
    if is_traced(mdp, tol):
        raise TypeError(
            "discount_path cannot run under jit, vmap or grad, because the number of breakpoints "
            "depends on the model's values. Call it on a concrete model, outside the transform."
        )
    _check_size(*mdp.kernel.shape)
    tol = _read_tol(tol)
    with jax.ensure_compile_time_eval():
        if not mdp.is_valid:
            raise numerical_failure(mdp)
        model = in_default_float(mdp)
        legal, transitions = (
            np.asarray(model.action_mask),
            np.array(dense_transitions(model.kernel), float),
        )
        if mdp.may_have_dead_ends:
            doomed, safe = avoiding_dead_ends(model.kernel, model.action_mask, model.dead_ends)
            # In a doomed state all actions are equally bad, so it is left only its first.
            legal = np.where(doomed[:, None], legal & (legal.cumsum(axis=1) == 1), safe)
    transitions /= transitions.sum(axis=2, keepdims=True)
    rewards = np.where(legal, np.asarray(model.parts.rewards, float), 0)
    # Scaling by a power of two moves no breakpoint, and keeps every sum far from overflow.
    rewards = np.ldexp(rewards, -np.frexp(np.abs(rewards).max())[1])

    with np.errstate(under="ignore"):
        pieces = list(_merge(_follow(transitions, rewards, legal, tol)))
    starts = np.minimum(expit([piece.start for piece in pieces]), np.nextafter(1, 0))
    # Of several breakpoints that round to one float, the last gives the policy beyond it.
    has_room = starts < np.r_[starts[1:], 1]
    actions = np.stack([piece.actions for piece in pieces])[has_room].astype(np.int32)
    policies = (actions[..., None] == np.arange(mdp.num_actions)).astype(default_float())
    return DiscountPath(starts[has_room][1:], *to_device((policies, actions)))


def _check_size(num_states: int, num_actions: int) -> None:
    if num_states > MAX_STATES or num_states**2 * num_actions > MAX_ENTRIES:
        raise ValueError(
            f"discount_path forms dense matrices, for at most {MAX_STATES} states and "
            f"{MAX_ENTRIES:,} entries of P, but this model has {num_states:,} states and "
            f"{num_actions:,} actions. Use jaxmdp.solve at the gammas that matter to you."
        )


def _read_tol(tol: float | None) -> float:
    if tol is None:
        return float(np.finfo(default_float()).eps)
    given = as_floats(tol, "tol")
    check_shape(given, "tol", ())
    if not 0 <= given < 1:
        raise ValueError(f"tol is a relative error, at least 0 and below 1, not {tol}.")
    return float(given)


def _follow(
    transitions: Float[np.ndarray, "S A S"],
    rewards: Float[np.ndarray, "S A"],
    legal: Bool[np.ndarray, "S A"],
    tol: float,
) -> Iterator[_Piece]:
    """Raise γ a panel at a time, and improve the policy wherever an advantage turns positive."""
    # The future can outweigh a difference in rewards only once γ is about as large as that.
    closest = np.diff(np.unique(rewards)).min(initial=1)
    logit, width = min(_FIRST_LOGIT, np.log(closest) + _FIRST_LOGIT / 2), _WIDEST
    piece = _Piece(logit, np.where(legal, rewards, -np.inf).argmax(axis=1), legal)
    with progress_bar("discount_path", unit="switch") as bar:
        for _ in range(_SWITCHES_PER_PAIR * legal.size):
            curves, switch = Curves(transitions, rewards, piece.actions), None
            while switch is None and logit < _LAST_LOGIT:
                panel = _fit(curves, legal, logit, width)
                width = min(panel.width * (2 if panel.could_be_wider else 1), _WIDEST)
                switch = panel.first_switch()
                logit = panel.start + panel.width if switch is None else switch.logit
                if logit > panel.start:
                    ties = piece.ties & panel.ties(logit, tol).reshape(legal.shape)
                    piece = piece._replace(ties=ties)
            yield piece
            if switch is None:
                return
            gains = switch.advantages.reshape(legal.shape)
            actions = np.where(gains.max(axis=1) > 0, gains.argmax(axis=1), piece.actions)
            piece = _Piece(switch.root, actions, legal)
            bar.set_postfix_str(f"gamma {expit(logit):.6g}", refresh=False)
            bar.update()
    raise _unresolved(logit)


def _fit(curves: Curves, legal: Bool[np.ndarray, "S A"], start: float, width: float) -> Panel:
    """The widest accurate panel from `start`, up to `width`."""
    while width >= _NARROWEST:
        if (panel := Panel(curves, legal.ravel(), start, width)).is_accurate:
            return panel
        width /= 2
    raise _unresolved(start)


def _unresolved(logit: float) -> ConvergenceError:
    return ConvergenceError(
        f"discount_path could not tell the actions apart from rounding near gamma = "
        f"{expit(logit):.17g}. Look for rewards or probabilities of vastly different sizes, or "
        "use jaxmdp.solve at the gammas that matter to you."
    )


def _merge(pieces: Iterable[_Piece]) -> Iterator[_Piece]:
    """Join neighbours for as long as every state has an action that is optimal on them all."""
    joined, *rest = pieces
    for piece in rest:
        ties = joined.ties & piece.ties
        if ties.any(axis=1).all():
            actions = ties.argmax(axis=1)
            for preferred in joined.actions, piece.actions:
                actions = np.where(ties[np.arange(len(ties)), preferred], preferred, actions)
            joined = _Piece(joined.start, actions, ties)
        else:
            yield joined
            joined = piece
    yield joined
