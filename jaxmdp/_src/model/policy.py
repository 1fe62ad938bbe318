"""Policies: checking them against a model, and making them from logits."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmdp._src.kernels.kernel import over_actions
from jaxmdp._src.model.alignment import aligned
from jaxmdp._src.model.constructors import MDP
from jaxmdp._src.model.process import Model, check_model
from jaxmdp._src.support.arrays import (
    as_array,
    as_floats,
    default_float,
    is_integer,
    is_traced,
    namespace,
    sum_rows,
)
from jaxmdp._src.support.checks import (
    check_shape,
    require,
)
from jaxmdp._src.support.derivatives import constant, with_derivative
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.probabilities import (
    clean_probabilities,
    is_clean,
    policy_tolerance,
    rounding,
)
from jaxmdp._src.support.subnormal import at_least_subnormal, is_subnormal
from jaxmdp._src.support.types import ActionMask, Flag, Input, PerAction, Policy, pytree

_LARGE_MODEL = 2**23
"""From this many transitions, it is worth compiling again to run a one-hot policy as actions."""


@pytree
class Softmax:
    """The policy π(a | s) ∝ exp(logits[s, a]) over the legal actions. It goes where policies go.

    Its gradient is formed from advantages: ρ(s, a) A(s, a) / (1 − γ) for J.
    Through an ordinary softmax that is a difference of action values, whose digits float32 loses
    when the values are large.

    Attributes:
        logits: (S, A), or (T, S, A) with a horizon. Those of masked actions have no effect.

    Example:
        >>> import jaxmdp as jm
        >>> mdp = jm.MDP([[[1.0]] * 2], [[1000, 1001]])
        >>> slope = jax.grad(lambda logits: jm.expected_return(mdp, 0.999, jm.Softmax(logits)))
        >>> slope(jnp.zeros((1, 2))).round(2).tolist()
        [[-250.0, 250.0]]
    """

    logits: Input


def read_policy(
    model: Model, policy: Input, horizon: int | None = None, *, keep_tiny: bool = False
) -> tuple[Any, bool]:
    """The policy as floats (S, A) or integers (S,), and whether it has a time axis before those.

    Its values are checked now if they are concrete. `keep_tiny` is as for `softmax_of`.
    """
    if not model.has_actions:
        if policy is not None:
            raise TypeError("An MRP has no actions, so it takes no policy.")
        return None, False
    if policy is None:
        raise TypeError("An MDP needs a policy: probabilities (S, A) or integer actions (S,).")
    if isinstance(policy, Softmax):
        table = softmax_of(model, policy.logits, horizon, keep_tiny=keep_tiny)
        return table, table.ndim == 3
    array = as_array(policy, "policy")
    are_actions, is_timed = _interpret(array, model.kernel.shape, horizon)
    ordered = aligned(
        policy, "policy", model.labels, "." * is_timed + ("S" if are_actions else "SA")
    )
    if ordered is not policy:
        array = as_array(ordered, "policy")
    if not are_actions:
        array = _as_probabilities(array)
    if not is_traced(array, model.parts.terminal):
        _check_rows(model, array, is_timed)
        if not is_traced(model.parts.legal):
            _check_mask(model, array, is_timed)
        if model.kernel.size >= _LARGE_MODEL and not are_actions and _is_one_hot(array):
            array = array.argmax(axis=-1)
    return array, is_timed


def _as_probabilities(given: Any) -> Any:
    policy, num_actions = as_floats(given, "policy"), given.shape[-1]
    if not is_traced(policy) and not is_clean(policy):
        policy = clean_probabilities(policy, num_actions)
    tolerance = policy_tolerance(num_actions, given.dtype)
    if tolerance == policy_tolerance(num_actions, policy.dtype):
        return policy
    # Later checks will not know that this float64 array was once float32.
    totals = sum_rows(constant(policy))[..., None]
    return policy / namespace(totals).where(abs(totals - 1) <= tolerance, totals, 1)


def _is_one_hot(policy: Any) -> bool:
    return bool((np.count_nonzero(policy, axis=-1) == 1).all())


def _interpret(policy: Any, shape: tuple[int, int], horizon: int | None) -> tuple[bool, bool]:
    """Whether `policy` holds actions rather than probabilities, and whether it depends on time."""
    num_states = shape[0]
    if is_integer(policy) and policy.shape == (horizon, num_states):
        if policy.shape == shape and not is_traced(policy) and (policy.sum(axis=1) == 1).all():
            raise ValueError(
                f"An integer policy of shape {shape} could be probabilities or an action for each "
                f"time and state. Give floats: {shape} for the first, "
                f"{(horizon, *shape)} for the second."
            )
        return True, True
    if policy.shape == (num_states,):
        if not is_integer(policy):
            raise TypeError(
                f"A policy of shape {policy.shape} must hold integer actions, not {policy.dtype}. "
                f"Probabilities have shape {shape}."
            )
        return True, False
    hint = f"Integer actions have shape {(num_states,)}. For many policies, use sweep or vmap."
    check_shape(policy, "policy", *policy_shapes(shape, horizon), hint=hint)
    return False, policy.ndim == 3


def policy_shapes(shape: tuple[int, int], horizon: int | None) -> list[tuple[int, ...]]:
    """(S, A), and (T, S, A) too if there is a horizon."""
    return [shape] if horizon is None else [shape, (horizon, *shape)]


def _place(model: Model, index: tuple[int, ...], is_timed: bool) -> str:
    state = model.labels.state(index[is_timed])
    return f"{state} at time {index[0]}" if is_timed else state


def _check_rows(model: Model, policy: Any, is_timed: bool = False) -> Any:
    xp = namespace(policy, model.parts.terminal)
    ignored, num_actions = xp.asarray(model.parts.terminal) > 0, model.num_actions
    if is_integer(policy):
        return require(
            ignored | ((policy >= 0) & (policy < num_actions)),
            lambda *i: (
                f"policy takes action {policy[i]} in {_place(model, i, is_timed)}, "
                f"but actions run from 0 to {num_actions - 1}."
            ),
        )
    totals, is_distribution = _row_totals(policy)

    def complain(*row: int) -> str:
        place = _place(model, row, is_timed)
        if (policy[row] >= 0).all():
            return (
                f"policy sums to {totals[row]:.10g} in {place}, not 1. Divide the row by its sum, "
                "or use jaxmdp.Softmax for logits."
            )
        action = int((policy[row] >= 0).argmin())
        return (
            f"policy gives {model.labels.action(action)} in {place} the probability "
            f"{policy[row][action]}. It must not be negative or NaN."
        )

    return require(ignored | is_distribution, complain)


def _row_totals(policy: Any) -> tuple[Any, Any]:
    """The sum of each row, and whether the row is a distribution."""
    if is_traced(policy):
        totals = over_actions("sum", lambda p: jnp.maximum(p, 0), policy)
        lowest = rounding(policy.shape[-1]) - over_actions("max", jnp.negative, policy)
    else:
        totals, lowest = sum_rows(policy), policy.min(axis=-1)
    return totals, (lowest >= 0) & (
        abs(totals - 1) <= policy_tolerance(policy.shape[-1], policy.dtype)
    )


def _check_mask(model: Model, policy: Any, is_timed: bool = False) -> Any:
    xp = namespace(policy, model.parts.terminal, model.parts.legal)
    legal, terminal = xp.asarray(model.parts.legal), xp.asarray(model.parts.terminal)[:, None] > 0
    if is_integer(policy):
        # One look-up for each state, since a pass over every action can cost more than a solve.
        actions = xp.clip(policy.astype(np.int32), 0, model.num_actions - 1)[..., None]
        legal = xp.take_along_axis(legal[(None,) * (policy.ndim - 1)], actions, -1)
    allowed = (legal > 0) | terminal[(None,) * (legal.ndim - 2)]

    def complain(*i: int) -> str:
        action = int(policy[i[:-1]]) if is_integer(policy) else i[-1]
        return (
            f"policy takes {model.labels.action(action)} in {_place(model, i, is_timed)}, which is "
            "masked. Give it probability 0, as jaxmdp.softmax_policy does."
        )

    return require(allowed if is_integer(policy) else allowed | ~(policy > 0), complain)


def standardize(model: Model, policy: Policy | None) -> tuple[Policy, Flag]:
    """Under `jit`: a policy that is safe to compute with, and whether the given one was valid."""
    if policy is None:
        return jnp.zeros(model.num_states, jnp.int32), jnp.bool_(True)
    if is_integer(policy):
        valid = _check_rows(model, policy) & _check_mask(model, policy)
        return jnp.clip(policy.astype(jnp.int32), 0, model.num_actions - 1), valid
    policy, terminal = policy.astype(float), model.terminal
    totals, is_distribution = _row_totals(jax.lax.stop_gradient(policy))
    takes_masked = over_actions("max", lambda p, legal: (p > 0) & ~legal, policy, model.action_mask)
    # Rescaling a row that is already right would only round each of its entries again.
    is_right = abs(totals - 1) <= 2 * jnp.finfo(totals.dtype).eps
    scales = jnp.where(is_distribution, jnp.where(is_right, 1, 1 / totals), jnp.nan)
    scales = jnp.where(terminal, 1, scales)
    clipped = with_derivative(jnp.maximum(policy, 0), policy)
    policy = jnp.where(terminal[:, None], 1 / model.num_actions, clipped * scales[:, None])
    return policy, (terminal | is_distribution & ~takes_masked).all()


def may_have_tiny_entry(policy: Policy | None) -> bool:
    """False only if it is known, without tracing, that float32 holds every probability."""
    is_table = policy is not None and not is_integer(policy)
    return is_table and default_float() == np.float32 and not is_clean(policy)


def lost_actions(model: Model, policy: Policy | None) -> ActionMask:
    """The actions whose probability underflowed. `standardize` makes these 0."""
    if policy is None or is_integer(policy):
        return jnp.zeros(model.kernel.shape, bool)
    return is_subnormal(policy.astype(float)) & model.parts.playable()


def probabilities_of(model: Model, policy: Policy) -> PerAction:
    """A standardized policy as an (S, A) table that is even at terminal states."""
    if is_integer(policy):
        policy = jax.nn.one_hot(policy, model.num_actions, dtype=float)
    legal = model.action_mask
    return jnp.where(model.terminal[:, None], even_over(legal), jnp.where(legal, policy, 0))


def even_over(legal: ActionMask) -> PerAction:
    weights = legal.astype(float)
    return weights / weights.sum(axis=-1, keepdims=True)


def softmax_policy(mdp: MDP, logits: Input) -> PerAction:
    """π(a | s) ∝ exp(logits[s, a]) over the legal actions. Masked logits have no effect.

    Args:
        mdp: the model, for its mask and labels.
        logits: (S, A).

    Returns:
        Probabilities (S, A), exactly 0 where masked.

    Raises:
        ValueError: if the shape is wrong, or a state's largest legal logit is not finite.

    Example:
        >>> import jaxmdp as jm
        >>> mdp = jm.MDP([[[1.0]] * 3], [0], action_mask=[[True, True, False]])
        >>> jm.softmax_policy(mdp, [[0, 0, 0]]).tolist()
        [[0.5, 0.5, 0.0]]
    """
    check_model(mdp, needs_actions=True)
    return softmax_of(mdp, logits, keep_tiny=True)


def softmax_of(
    mdp: Model, logits: Input, horizon: int | None = None, *, keep_tiny: bool = False
) -> PerAction:
    """`softmax_policy`, for logits that may have a time axis of length `horizon`.

    With `keep_tiny`, a probability that underflows float32 is subnormal rather than 0.
    """
    logits = as_floats(aligned(logits, "logits", mdp.labels, "SA", ".SA"), "logits")
    check_shape(logits, "logits", *policy_shapes(mdp.kernel.shape, horizon))
    if not is_traced(logits, mdp.parts.legal):
        largest = np.where(np.asarray(mdp.parts.legal) > 0, logits, -np.inf).max(axis=-1)
        require(
            abs(largest) <= np.finfo(default_float()).max,
            lambda *i: (
                f"The largest legal entry of logits in {_place(mdp, i, len(i) > 1)} is "
                f"{largest[i]}. It must be finite."
            ),
        )
    return _masked_softmax(logits, mdp.parts.legal, keep_tiny and default_float() == np.float32)


@entry_point(static_argnums=2)
def _masked_softmax(logits: PerAction, legal: PerAction, keep_tiny: bool) -> PerAction:
    legal = jnp.broadcast_to(legal > 0, logits.shape)
    logits = jnp.where(legal, logits, -jnp.inf)
    # The direct derivative of a nearly certain action, π − π², would cancel. Holding its gap at 0
    # makes autodiff find it as minus the sum of the other actions' derivatives.
    peaks = over_actions("max", jnp.positive, logits)[..., None]
    gaps = logits - peaks
    leads = (gaps == 0) & (over_actions("sum", lambda x: 1.0 * (x == 0), gaps) == 1)[..., None]
    weights = jnp.exp(with_derivative(gaps, jnp.where(leads, 0, gaps)))
    if logits.dtype == jnp.float32:
        # A gap of 30 is rounded by 1e-6. Knuth's two-sum finds what was lost.
        part = gaps - logits
        lost = jax.lax.stop_gradient((logits - (gaps - part)) - (peaks + part))
        weights *= 1 + jnp.where(jnp.abs(lost) < 1e-4, lost, 0)
    weights = jax.lax.optimization_barrier(weights)
    # The select stops the infinite slope of a caller's log(0) from reaching the logits.
    policy = jnp.where(legal, weights / over_actions("sum", jnp.positive, weights)[..., None], 0)
    return at_least_subnormal(policy, gaps > -jnp.inf) if keep_tiny else policy
