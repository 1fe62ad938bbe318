"""Gradient ascent on a function of a policy's occupancy."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial
from jaxtyping import Array, Float, PyTree

from jaxmdp._src.bellman.problem import numerical_failure
from jaxmdp._src.model import MDP, read_gamma
from jaxmdp._src.model.gamma import taking_discount
from jaxmdp._src.model.policy import policy_shapes
from jaxmdp._src.model.process import check_model, in_default_float
from jaxmdp._src.optimize import optimizers
from jaxmdp._src.optimize.ascent import Ascent
from jaxmdp._src.optimize.landscape import Landscape
from jaxmdp._src.optimize.occupancy_objectives import Objective, check_no_dead_ends, expected_return
from jaxmdp._src.optimize.parameters import logits_function, read_table, split_floats
from jaxmdp._src.support.arrays import (
    default_float,
    is_float,
    is_traced,
)
from jaxmdp._src.support.checks import (
    MOST_STEPS,
    ConvergenceError,
    check_count,
    check_fits,
    check_shape,
    has_failed,
    poison,
)
from jaxmdp._src.support.derivatives import recomputed, with_derivative
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.snapshot import has_primitive, snapshot
from jaxmdp._src.support.summary import result
from jaxmdp._src.support.types import Input, PerAction, Scalar


@result(
    policy="S A", params=None, occupancy="S A", history=None, records=None, optimizer_state=None
)
class Optimization(NamedTuple):
    """What `optimize_policy` returns. Pass it back as `start` to go on.

    Attributes:
        policy: (S, A) probabilities after the last step, or (H, S, A) if they depend on time.
        params: the parameters behind `policy`.
        value: the objective at `policy`.
        occupancy: the normalised (S, A) occupancy of `policy`.
        history: (T,) the objective as each step of this call began, so the first is the start's.
        records: `record(policy)` at the same moments as `history`, with time as the first axis.
        optimizer_state: what `start` needs to go on.

    Example:
        >>> import jaxmdp as jm
        >>> jm.optimize_policy(jm.MDP([[[1, 0], [0, 1]]] * 2, [1, 2]), 0.5, steps=5).history.shape
        (5,)
    """

    policy: PerAction
    params: PyTree
    value: Scalar
    occupancy: PerAction
    history: Float[Array, "T"]
    records: PyTree
    optimizer_state: optax.OptState


def optimize_policy(
    mdp: MDP,
    gamma: Input,
    *,
    steps: int,
    objective: Objective | None = None,
    optimizer: optax.GradientTransformation | None = None,
    natural: bool = False,
    projected: bool = False,
    horizon: int | None = None,
    params: PyTree = None,
    policy: Callable[[PyTree], PerAction] | None = None,
    start: Optimization | None = None,
    record: Callable[[PerAction], PyTree] | None = None,
) -> Optimization:
    """Maximise `objective(mdp, gamma, occupancy)` over policies, by exact gradients.

    With ρ the occupancy, and A the advantages under the reward ∂objective/∂ρ, the gradient in the
    logits is ρ(s, a) A(s, a), and the natural gradient is A (Kakade, 2001).

    Args:
        mdp: a model with no dead ends.
        gamma: the discount factor. It may be 1 only with a `horizon`.
        steps: at most 10⁸. All are taken, since a tiny gradient does not mean that the optimum is
            near. A long eager run shows progress and can be interrupted.
        objective: a function of the normalised (S, A) occupancy. By default, the expected return.
        optimizer: one from optax, whose loss is minus the objective. So `polyak_sgd` and `momo`
            must be told a lower bound on that. The default is Rprop, which follows the sign of each
            derivative with a step that adapts, so it needs no tuning to the rewards.
        natural: hand the optimiser the natural gradient. For a `policy` function that is the
            least-squares fit of A by ∇ log π, which takes a singular value decomposition.
        projected: climb in the policy's own entries, and project each step onto the simplex.
        horizon: count only H decisions. The policy then depends on time, unless `params` or
            `policy` gives one (S, A) table. The objective gets the occupancy of those steps, and
            the γ whose 1 / (1 − γ) is their total weight, so the default is the H-step return.
        params: where to begin. Without `policy` these are the logits, by default 0, or if
            `projected` the probabilities, by default uniform. A `Softmax` serves for either.
        policy: maps `params`, a pytree of floats or an Equinox module, to (S, A) logits or a
            `Softmax`, not to probabilities. The softmax is taken here, over the legal actions.
        start: an earlier result to go on from, given the same `optimizer` and `policy`.
        record: maps each step's (S, A) probabilities to any arrays, which become `records`.

    Returns:
        An `Optimization`. Its derivatives run through the steps. An optimiser that follows signs,
        as the default does, moves in jumps, so then all but `value` and `history` have the
        derivative NaN, unless the final policy is deterministic.

    Raises:
        ValueError: γ is 1 with no horizon, the model has a dead end, or the arguments clash.
        ConvergenceError: the objective or the parameters stopped being finite.

    Example:
        >>> import jaxmdp as jm
        >>> mdp = jm.MDP([[[1, 0], [0, 1]]] * 2, [[1, 2], [0, 3]])
        >>> result = jm.optimize_policy(mdp, 0.5, steps=50)
        >>> print(f"{result.history[0]:.2f} -> {result.value:.2f}", result.policy.argmax(axis=1))
        3.00 -> 5.50 [1 1]
    """
    check_model(mdp, needs_actions=True)
    steps, discount = check_count(steps, "steps", 0, MOST_STEPS), read_gamma(gamma)
    if horizon is not None:
        horizon = check_count(horizon, "horizon", 1, MOST_STEPS)
        check_fits("A policy for each time", (horizon, *mdp.kernel.shape), 32, "Shorten horizon.")
    elif not is_traced(discount) and discount.complement == 0:
        raise ValueError(
            "optimize_policy needs gamma < 1, because normalised occupancy is undefined at 1. "
            "Use a gamma just below it, a horizon, or jaxmdp.solve for the best total reward."
        )
    check_no_dead_ends(mdp)
    _check_method(optimizer, natural, projected, policy, objective=objective, record=record)
    mdp, objective = in_default_float(mdp), objective or expected_return
    params = params if start is None else _resumed_params(start, params)
    params, combine = split_floats(
        params if policy is not None else read_table(params, mdp, horizon, projected)
    )
    logits_of = policy and logits_function(policy, params, combine)
    logits = params if logits_of is None else jax.eval_shape(_call, logits_of, params)
    hint = "It gives the logits of every state at once: use jax.vmap over the states."
    check_shape(logits, "policy(params)", *policy_shapes(mdp.kernel.shape, horizon), hint=hint)
    # The default needs only the gradient's signs, which advantages give without underflow.
    is_natural = policy is None if optimizer is None else bool(natural)
    method = logits.shape, horizon, is_natural, bool(projected)
    occupancy_type = jax.ShapeDtypeStruct(mdp.kernel.shape, default_float())
    bound = taking_discount(objective, mdp, discount, occupancy_type)
    landscape = Landscape(mdp, discount, bound, logits_of, *method)
    position, move = optimizers.begin(optimizer, landscape, params, start and start.optimizer_state)
    probabilities = jax.ShapeDtypeStruct(logits.shape, default_float())
    ascent = Ascent(landscape, record and snapshot(record, probabilities), move)

    position, trace = ascent.run(position, steps)
    final_policy, value, occupancy = landscape.outcome_at(position.params)
    outcome = final_policy, position.params, occupancy, trace.records
    if is_traced(value):
        if steps and (optimizer is None or has_primitive(move, "sign")):
            outcome = _without_derivative(outcome, (landscape, params), mdp.terminal, final_policy)
        outcome, trace = poison((outcome, trace), ~jnp.isnan(value))
    elif has_failed(value):
        # With a horizon the objective gets a γ below 1, and any such will do to explain it.
        raise _failure(mdp, discount.given if horizon is None else 0.5, objective, trace.history)
    elif steps and optimizer is not None:
        first = float(np.asarray(trace.history)[0])
        if first > 0 and float(value) <= 1.0001 * first:
            optimizers.check_lower_bound(optimizer, params, -first)
    final_policy, params, occupancy, records = outcome
    state = position.optimizer_state
    return Optimization(
        final_policy, combine(params), value, occupancy, trace.history, records, state
    )


def _check_method(
    optimizer: Any, natural: bool, projected: bool, policy: Any, **functions: Any
) -> None:
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer must be an optax optimiser, such as optax.adam(0.1), not {optimizer!r}."
        )
    if projected and (natural or policy is not None):
        raise ValueError(
            "projected=True follows the plain gradient in a table of probabilities. "
            f"Leave out {'natural' if natural else 'policy'}."
        )
    for name, function in (functions | {"policy": policy}).items():
        if function is not None and not callable(function):
            hint = " To begin from given logits, pass them as params." * (name == "policy")
            raise TypeError(f"{name} must be a function, not {type(function).__name__}.{hint}")


def _resumed_params(start: Optimization, params: PyTree) -> PyTree:
    if not isinstance(start, Optimization):
        raise TypeError(
            f"start must be a result of optimize_policy, not {type(start).__name__}. "
            "To begin from given parameters, pass them as params."
        )
    if params is not None:
        raise ValueError("Pass params to begin afresh or start to go on, but not both.")
    return start.params


def _call(logits_of: Partial, params: PyTree) -> PerAction:
    return logits_of(params)


@entry_point
@recomputed  # Or `jax_debug_nans` would find the NaN among the values kept for reverse mode.
def _without_derivative(
    outcome: PyTree, inputs: PyTree, terminal: Array, policy: PerAction
) -> PyTree:
    """`outcome`, with a NaN derivative in all the `inputs` unless `policy` is deterministic.

    Steps that follow signs have the derivative 0, though the optimum that they approach does move.
    """
    is_mixed = (~terminal & (policy.max(axis=-1) < 1 - 1e-6)).any()
    total = sum(leaf.sum() for leaf in jax.tree.leaves(inputs) if is_float(leaf))
    drift = total * jnp.where(is_mixed, jnp.nan, 0)
    return jax.tree.map(
        lambda x: with_derivative(x, x + drift.astype(x.dtype)) if is_float(x) else x, outcome
    )


def _failure(mdp: MDP, gamma: Input, objective: Objective, history: Array) -> ValueError:
    if not mdp.is_valid:
        return numerical_failure(mdp)
    # Given concrete arguments, an objective can say for itself what is wrong with it.
    uniform = np.full(mdp.kernel.shape, 1 / mdp.parts.rewards.size)
    objective(mdp, np.float64(gamma), jnp.asarray(uniform))
    step = int(np.isnan(np.append(history, np.nan)).argmax())
    if step == 0:
        return ConvergenceError(
            "The objective is not finite at the first policy. Check params, and guard any "
            "logarithm or division against zero occupancy, as jaxmdp.objectives do."
        )
    return ConvergenceError(
        f"After step {step:,} the parameters, the objective or its gradient were not finite. "
        "Lower the learning rate, scale the rewards down, or guard the objective against zero "
        "occupancy, as jaxmdp.objectives do."
    )
