"""Returns of reward sequences. Time is the first axis."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxmdp._src.bellman.stopping import read_positive
from jaxmdp._src.linear import Discount
from jaxmdp._src.model import read_gamma
from jaxmdp._src.support.arrays import as_array, as_floats, default_float, is_traced, namespace
from jaxmdp._src.support.checks import (
    check_finite,
    check_not_negative,
    check_shape,
    check_unit_interval,
    poison,
    read_flags,
    require,
)
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.float64 import KeepDtype, with_float64_value
from jaxmdp._src.support.types import Input, Scalar, pytree, static


def returns(
    rewards: Input,
    gamma: Input,
    *,
    terminated: Input = None,
    truncated: Input = None,
    next_values: Input = None,
    lam: Input = 1.0,
) -> Float[Array, "T ..."]:
    """The λ-returns G_t = r_t + γ_t ((1 − λ_t) v_t + λ_t G_(t+1)), with v_t = `next_values[t]`.

    Nothing crosses the end of an episode, so the steps after one may be padded with anything, even
    NaN. Their own returns are then NaN.

    Args:
        rewards: (T, ...) with time as the first axis.
        gamma: the discount factor, in [0, 1]: a scalar, (T,), or like `rewards`.
        terminated: (T,) or like `rewards`. True where step t ends its episode: nothing follows r_t.
        truncated: likewise, True where the episode is cut off after step t: v_t follows r_t.
        next_values: like `rewards`, the value of the state that step t reaches. It also follows the
            last step.
        lam: λ, in [0, 1], in the same shapes as γ. Below 1, it needs `next_values`. A 0 cuts the
            trace after that step, as Watkins's Q(λ) does before an exploratory action.

    Returns:
        G_t for every t, shaped like `rewards`.

    Raises:
        ValueError: the shapes differ, `next_values` is needed, or the first return is not finite.

    Example:
        >>> returns([1, 1, 1], 0.5).tolist()
        [1.75, 1.5, 1.0]
    """
    steps = _read_steps(rewards, terminated, truncated, next_values)
    lam, valid = _read_rates(lam, "lam", shape := steps["rewards"].shape)
    valid &= steps.pop("valid")
    if not isinstance(gamma, float | Discount) and as_array(gamma, "gamma").ndim:
        gammas, in_range = _read_rates(gamma, "gamma", shape)
        rounded = gammas.astype(default_float())
        steps["gammas"] = (rounded,) if is_traced(gammas) else (rounded, gammas - rounded)
        gamma, valid = 1.0, valid & in_range
    if next_values is None:
        valid &= require(
            lam == 1, lambda *_: "lam below 1 needs next_values to bootstrap from.", lam
        )
    if lam.ndim:
        steps["lams"], lam = lam, 1.0
    given = None if valid is True else valid
    first, every = _returns(_Sequence(**steps), read_gamma(gamma), lam, given)
    return _verified(first, every, steps)


def discounted_return(rewards: Input, gamma: Input) -> Float[Array, "..."]:
    """G_0 = Σ_t γ^t r_t, which is 0 for an empty sequence.

    Args:
        rewards: (T, ...) with time as the first axis.
        gamma: the discount factor, in [0, 1].

    Returns:
        The total, shaped like one step of `rewards`.

    Raises:
        ValueError: γ is out of range, or the total is not finite.

    Example:
        >>> float(discounted_return([0, 0, 0, 10], 0.5))
        1.25
    """
    steps = {"rewards": _read_numbers(rewards, "rewards")}
    sequence = _Sequence(**steps, keeps_all=False)  # type: ignore[arg-type]
    first, _ = _returns(sequence, read_gamma(gamma), 1.0, None)
    return _verified(first, first, steps)


def truncation_horizon(gamma: Input, max_reward: Input, tol: Input) -> Any:
    """The least H ≥ 1 with γ^H · max_reward / (1 − γ) ≤ tol.

    Args:
        gamma: the discount factor, below 1.
        max_reward: a bound on the size of any reward.
        tol: the most that the rewards from step H on may add to a return.

    Returns:
        H, as an `int` unless an argument is traced.

    Raises:
        ValueError: γ is not in [0, 1), `max_reward` is negative, or `tol` is not positive.

    Example:
        >>> truncation_horizon(0.5, 10, 1e-3), truncation_horizon(0.9, 10, 1e-3)
        (15, 110)
    """
    discount, tol = read_gamma(gamma), read_positive(tol, "tol")
    max_reward = as_floats(max_reward, "max_reward")
    check_shape(max_reward, "max_reward", ())
    gamma, complement = discount.given, discount.complement
    valid = check_not_negative(max_reward, "max_reward") & require(
        complement > 0,
        lambda: "At gamma = 1 no horizon bounds what is cut off. Use gamma < 1.",
        complement,
    )
    xp = namespace(discount, max_reward, tol)

    def suffices(horizon: Any) -> Any:
        return gamma**horizon * max_reward / complement <= tol

    with np.errstate(divide="ignore", invalid="ignore"):
        exact = (xp.log(tol) + xp.log(complement) - xp.log(max_reward)) / xp.log(gamma)
    guess = xp.fmax(xp.ceil(exact), 1)
    # The logarithms can round across a whole number.
    horizon = xp.where(
        (guess > 1) & suffices(guess - 1), guess - 1, xp.where(suffices(guess), guess, guess + 1)
    )
    if xp is np:
        return int(horizon)
    return poison(horizon.astype(int), valid & (gamma >= 0) & (tol > 0))


@pytree
class _Sequence:
    rewards: Float[Array, "T ..."]
    terminated: Bool[Array, "T ..."] | None = None
    truncated: Bool[Array, "T ..."] | None = None
    next_values: Float[Array, "T ..."] | None = None
    lams: Float[Array, "T ..."] | None = None
    gammas: tuple[Float[Array, "T ..."], ...] = ()
    """Terms that add up to each step's γ: its rounded value, and what that lost if it is known."""
    keeps_all: bool = static(default=True)


def _read_numbers(data: Input, name: str) -> Any:
    array = data if isinstance(data, jax.Array) else as_array(data, name)
    if array.ndim == 0:
        raise ValueError(f"{name} must be a sequence with time as its first axis, not a scalar.")
    return array if array.dtype == default_float() else array.astype(default_float())


def _read_rates(data: Input, name: str, shape: tuple[int, ...]) -> tuple[Any, Any]:
    rates = as_floats(data, name)
    check_shape(rates, name, (), shape[:1], shape)
    return rates, check_unit_interval(rates, name)


def _read_steps(
    rewards: Input, terminated: Input, truncated: Input, next_values: Input
) -> dict[str, Any]:
    rewards = _read_numbers(rewards, "rewards")
    steps = {"rewards": rewards, "valid": True}
    for name, flags in (("terminated", terminated), ("truncated", truncated)):
        if flags is not None:
            steps[name], is_binary = read_flags(flags, name)
            check_shape(steps[name], name, rewards.shape, rewards.shape[:1])
            steps["valid"] &= is_binary
    if next_values is not None:
        steps["next_values"] = _read_numbers(next_values, "next_values")
        check_shape(steps["next_values"], "next_values", rewards.shape)
    elif truncated is not None:
        steps["valid"] &= require(
            ~steps["truncated"],
            lambda t, *_: (
                f"Step {t} is truncated, so its return needs next_values. "
                "If nothing follows it, mark it terminated instead."
            ),
        )
    return steps


def _verified(first: Array, result: Array, steps: dict[str, Any]) -> Array:
    """`result`, unless a NaN or an infinity was carried back to the `first` return."""
    if is_traced(first) or np.isfinite(np.asarray(first)).all():
        return result
    for name in ("rewards", "next_values"):
        check_finite(np.asarray(steps.get(name, 0)), name, unless=np.isfinite(np.asarray(first)))
    raise ValueError(f"The returns overflow {first.dtype}. Scale the rewards down.")


@entry_point
def _returns(sequence: _Sequence, discount: Discount, lam: Scalar, valid: Any) -> tuple[Array, Any]:
    """G_0 and every G_t. A NaN γ spoils every step, so bad input needs no pass of its own."""
    discount = poison(discount.checked(), True if valid is None else valid)
    first, every = with_float64_value(_scan, KeepDtype(sequence), discount, jnp.asarray(lam, float))
    return poison(first, discount.is_valid), every


def _scan(wrapped: KeepDtype, discount: Discount, lam: Scalar) -> tuple[Array, Array | None]:
    sequence: _Sequence = wrapped.arrays
    common, rewards, next_values = discount.gamma, sequence.rewards, sequence.next_values
    has_ends = sequence.terminated is not None or sequence.truncated is not None

    def scaled(weight: Scalar, value: Array) -> Array:
        """`weight * value`, whose derivative in `weight` ignores NaN or infinite padding."""
        if not has_ends:
            return weight * value
        is_finite = jnp.isfinite(value)
        return weight * jnp.where(is_finite, value, 0) + jnp.where(is_finite, 0, value)

    def back_up(later: Array, step: _Sequence) -> tuple[Array, Array | None]:
        gamma = common * sum(term.astype(float) for term in step.gammas) if step.gammas else common
        trace = lam if step.lams is None else step.lams.astype(float)
        if step.next_values is not None:
            value = step.next_values.astype(float)
            later = scaled(1 - trace, value) + scaled(trace, later)
            later = later if step.truncated is None else jnp.where(step.truncated, value, later)
        # Whatever follows the end of an episode may hold anything.
        later = later if step.terminated is None else jnp.where(step.terminated, 0, later)
        current = step.rewards.astype(float) + scaled(gamma, later)
        return current, current.astype(rewards.dtype) if sequence.keeps_all else None

    has_values = next_values is not None and len(rewards)
    last = next_values[-1].astype(float) if has_values else jnp.zeros(rewards.shape[1:])  # type: ignore[index]
    return lax.scan(back_up, last, sequence, reverse=True)
