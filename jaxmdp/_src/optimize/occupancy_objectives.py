"""The objectives that `jaxmdp.objectives` offers."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float

from jaxmdp._src.bellman.problem import Problem
from jaxmdp._src.bellman.stopping import read_positive
from jaxmdp._src.evaluate.occupancy import check_normalizable
from jaxmdp._src.model import MDP, read_gamma
from jaxmdp._src.model.alignment import aligned, axes_of, has_axes
from jaxmdp._src.model.process import check_model
from jaxmdp._src.optimize.entropy import x_log_x
from jaxmdp._src.support.arrays import as_floats, is_traced, to_host
from jaxmdp._src.support.checks import (
    check_choice,
    check_not_negative,
    check_shape,
    poison,
    require,
)
from jaxmdp._src.support.probabilities import rounding
from jaxmdp._src.support.types import Input, PerAction, Scalar

type Objective = Callable[[MDP, Any, PerAction], Scalar]


def expected_return(mdp: MDP, gamma: Input, occupancy: Input) -> Scalar:
    """⟨ρ, r⟩ / (1 − γ), which is `jaxmdp.expected_return` of the policy behind ρ.

    Args:
        mdp: a model with no dead ends.
        gamma: the discount factor, below 1.
        occupancy: (S, A), normalised. Terminal states and masked actions are left out.

    Returns:
        A scalar.

    Raises:
        ValueError: γ is 1, the model has a dead end, or the occupancy is negative or misshapen.

    Example:
        >>> import jaxmdp as jm
        >>> float(expected_return(jm.MDP([[[1.0]] * 2], [[1, 3]]), 0.5, [[0.5, 0.5]]))
        4.0
    """
    return _total(mdp, gamma, (_read_occupancy(mdp, occupancy) * mdp.rewards).sum())


def state_entropy(mdp: MDP, gamma: Input, occupancy: Input) -> Scalar:
    """−Σ_s ρ(s) log ρ(s), which rewards visiting every state.

    Args:
        mdp: a model with no dead ends.
        gamma: not used. Every objective takes it.
        occupancy: (S, A), normalised. Terminal states and masked actions are left out.

    Returns:
        A scalar.

    Raises:
        ValueError: the model has a dead end, or the occupancy is negative or misshapen.

    Example:
        >>> import jaxmdp as jm
        >>> mdp = jm.MDP([[[0, 1]], [[1, 0]]], [0, 0])
        >>> print(f"{state_entropy(mdp, 0.9, [[0.5], [0.5]]):.4f}")
        0.6931
    """
    return -x_log_x(_read_occupancy(mdp, occupancy).sum(axis=1)).sum()


def policy_entropy(mdp: MDP, gamma: Input, occupancy: Input) -> Scalar:
    """Σ_s ρ(s) H(π(· | s)): the entropy of the choice of action, on average over the steps.

    Args:
        mdp: a model with no dead ends.
        gamma: not used. Every objective takes it.
        occupancy: (S, A), normalised. Terminal states and masked actions are left out.

    Returns:
        A scalar.

    Raises:
        ValueError: the model has a dead end, or the occupancy is negative or misshapen.

    Example:
        >>> import jaxmdp as jm
        >>> mdp = jm.MDP([[[1.0]] * 3], [0], action_mask=[[True, True, False]])
        >>> print(f"{policy_entropy(mdp, 0.9, [[0.5, 0.5, 0]]):.4f}")
        0.6931
    """
    mass = _read_occupancy(mdp, occupancy)
    return (x_log_x(mass.sum(axis=1)) - x_log_x(mass).sum(axis=1)).sum()


def entropy_regularized(temperature: Input) -> Objective:
    """The return when each step also pays τ H(π(· | s)). `solve(temperature=τ)` maximises it.

    Args:
        temperature: τ, which is positive. It may be traced.

    Returns:
        The objective `expected_return` + τ `policy_entropy` / (1 − γ).

    Raises:
        ValueError: the temperature is not positive.

    Example:
        >>> import jaxmdp as jm
        >>> print(f"{entropy_regularized(1)(jm.MDP([[[1.0]] * 2], [0]), 0.5, [[0.5, 0.5]]):.4f}")
        1.3863
    """
    return Partial(_entropy_regularized, read_positive(temperature, "temperature"))


def imitation(target: Input, *, divergence: str = "jensen_shannon") -> Objective:
    """Minus the divergence of the occupancy from `target`: 0 where they match, and else negative.

    Args:
        target: a normalised occupancy, (S, A), or (S,) to match the states alone.
        divergence: "jensen_shannon", which is always finite, or "kl" for KL(ρ ‖ target), which
            needs a target that is positive throughout.

    Returns:
        An objective, which is a function of `(mdp, gamma, occupancy)`.

    Raises:
        ValueError: the target is not a distribution, or the divergence is unknown.
        TypeError: the target has labels, which cannot be matched without a model.

    Example:
        >>> import jaxmdp as jm
        >>> print(f"{imitation([[1, 0]])(jm.MDP([[[1.0]] * 2], [0]), 0.9, [[0, 1]]):.4f}")
        -0.6931
    """
    check_choice(divergence, "divergence", _DIVERGENCES)
    if has_axes(target) and any(keys != list(range(len(keys))) for keys in axes_of(target)):
        raise TypeError(
            "imitation has no model against which to match the labels of target. "
            "Put it in the model's order with .reindex, and pass .to_numpy()."
        )
    target = as_floats(target, "target")
    _check_distribution(target, "target")
    return Partial(_DIVERGENCES[divergence], target)


def counts_each_decision(objective: Objective) -> bool:
    """Whether it is a sum over decisions, which pooling the occupancy over time would change."""
    return getattr(objective, "func", objective) in (policy_entropy, _entropy_regularized)


def check_no_dead_ends(mdp: MDP) -> None:
    require(
        to_host(mdp.parts.dead_ends) == 0,
        lambda s: (
            f"Every reward in {mdp.labels.state(s)} is -inf, so a policy that tries every action "
            "has no finite objective. Mask the actions that risk it and make it terminal, give it "
            "a finite penalty, or use jaxmdp.solve."
        ),
        about=mdp.parts.dead_ends,
    )


def _entropy_regularized(temperature: Scalar, mdp: MDP, gamma: Input, occupancy: Input) -> Scalar:
    bonus = poison(temperature, temperature > 0) * policy_entropy(mdp, gamma, occupancy)
    return expected_return(mdp, gamma, occupancy) + _total(mdp, gamma, bonus)


def _minus_jensen_shannon(target: Input, mdp: MDP, gamma: Input, occupancy: Input) -> Scalar:
    mass, wanted = _comparable(mdp, occupancy, target)
    return (x_log_x((mass + wanted) / 2) - (x_log_x(mass) + x_log_x(wanted)) / 2).sum()


def _minus_kl(target: Input, mdp: MDP, gamma: Input, occupancy: Input) -> Scalar:
    mass, wanted = _comparable(mdp, occupancy, target)
    counted = mdp.parts.playable() if target.ndim == 2 else mdp.parts.playable().any(axis=1)
    valid = require(
        (target > 0) | ~counted,
        lambda s, *_: (
            f"target has a zero in {mdp.labels.state(s)}, so KL(occupancy ‖ target) is infinite. "
            'Smooth the target, or use divergence="jensen_shannon".'
        ),
        about=target,
    )
    # The last two terms keep each entry a divergence when terminal mass is left out.
    terms = x_log_x(mass) - mass * jnp.log(jnp.where(counted, wanted, 1)) - mass + wanted
    return poison(-terms.sum(), valid)


_DIVERGENCES = {"jensen_shannon": _minus_jensen_shannon, "kl": _minus_kl}


def _total(mdp: MDP, gamma: Input, per_step: Scalar) -> Scalar:
    """The discounted total of an amount paid on average at each step."""
    discount = read_gamma(gamma)
    check_normalizable(Problem(mdp, discount, None), True)
    return poison(per_step / discount.checked().complement, ~discount.is_one)


def _read_occupancy(mdp: MDP, occupancy: Input) -> PerAction:
    check_model(mdp, needs_actions=True)
    check_no_dead_ends(mdp)
    mass = as_floats(aligned(occupancy, "occupancy", mdp.labels, "SA"), "occupancy")
    check_shape(mass, "occupancy", mdp.kernel.shape)
    valid = check_not_negative(mass, "occupancy") & mdp.is_valid & ~mdp.dead_ends.any()
    return poison(jnp.where(mdp.parts.playable(), jnp.asarray(mass, float), 0), valid)


def _comparable(mdp: MDP, occupancy: Input, target: Input) -> tuple[Float[Array, "S *A"], ...]:
    """The occupancy and the target, in the target's shape and without what is left out."""
    mass = _read_occupancy(mdp, occupancy)
    check_shape(target, "target", mass.shape, mass.shape[:1])
    valid = _check_distribution(target, "target")
    wanted = poison(jnp.asarray(target, float), valid)
    if target.ndim == 1:
        return mass.sum(axis=1), wanted * (1 - mdp.parts.terminal)
    return mass, wanted * jnp.asarray(mdp.parts.playable(), float)


def _check_distribution(mass: Any, name: str) -> Any:
    mass = mass if is_traced(mass) else np.asarray(mass, float)
    return check_not_negative(mass, name) & require(
        abs(mass.sum() - 1) <= max(rounding(mass.size), 1e-4),
        lambda: f"{name} sums to {mass.sum():.6g}, not 1. Divide it by its sum.",
        about=mass,
    )
