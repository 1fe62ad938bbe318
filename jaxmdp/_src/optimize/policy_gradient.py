"""Gradient ascent on a function of a policy's occupancy."""

import time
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
from jaxmdp._src.model.alignment import aligned
from jaxmdp._src.model.process import check_model, in_default_float
from jaxmdp._src.optimize.ascent import Ascent, Position, Trace
from jaxmdp._src.optimize.landscape import Landscape
from jaxmdp._src.optimize.occupancy_objectives import Objective, expected_return
from jaxmdp._src.support.arrays import (
    as_floats,
    default_float,
    is_float,
    is_staged,
    is_traced,
    namespace,
    to_device,
)
from jaxmdp._src.support.checks import (
    ConvergenceError,
    check_count,
    check_shape,
    has_failed,
    poison,
    require,
)
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.snapshot import current
from jaxmdp._src.support.staging import progress_bar
from jaxmdp._src.support.summary import result
from jaxmdp._src.support.types import Input, PerAction, Scalar

_STAGE_SECONDS = 0.5
"""An eager run returns to Python about this often."""
_FASTEST_GROWTH = 4
_LONGEST_STAGE = 256
_STAGE_WORK = 2**29
"""The most steps times transitions in a stage, which keeps its padded records small."""


@result(
    policy="S A", params=None, occupancy="S A", history=None, records=None, optimizer_state=None
)
class Optimization(NamedTuple):
    """What `optimize_policy` returns. Pass it back as `start` to go on."""

    policy: PerAction
    params: PyTree
    value: Scalar
    """The objective at `policy`."""
    occupancy: PerAction
    history: Float[Array, "T"]
    """The objective as each step of this call began, so the first entry is that of the start."""
    records: PyTree
    """`record(policy)` at the same moments as `history`, with time as the first axis."""
    optimizer_state: optax.OptState


def optimize_policy(
    mdp: MDP,
    gamma: Input,
    *,
    steps: int,
    objective: Objective | None = None,
    optimizer: optax.GradientTransformation | None = None,
    natural: bool = False,
    params: PyTree = None,
    policy: Callable[[PyTree], PerAction] | None = None,
    start: Optimization | None = None,
    record: Callable[[PerAction], PyTree] | None = None,
) -> Optimization:
    """Maximise `objective(mdp, gamma, occupancy)` over softmax policies, by exact gradients.

    Args:
        steps: all of them are taken, since a tiny gradient does not mean that the optimum is near.
        objective: a function of the normalised (S, A) occupancy. By default, the expected return.
        optimizer: any from optax. The default follows the sign of each derivative with a step
            that adapts, so it needs no tuning to the rewards.
        natural: hand the optimiser the natural gradient. For a table of logits only.
        params: where to begin. Without `policy` these are the logits, by default 0.
        policy: maps `params`, any pytree of floats, to (S, A) logits, not probabilities. The
            softmax is taken here, over the legal actions.
        start: an earlier result to go on from, given the same `optimizer` and `policy`.
        record: maps each step's (S, A) probabilities to any arrays, which become `records`.

    >>> import jaxmdp as jm
    >>> mdp = jm.MDP([[[1, 0], [0, 1]]] * 2, [[1, 2], [0, 3]])
    >>> result = jm.optimize_policy(mdp, 0.5, steps=50)
    >>> print(f"{result.history[0]:.2f} -> {result.value:.2f}", result.policy.argmax(axis=1))
    3.00 -> 5.50 [1 1]
    """
    check_model(mdp, needs_actions=True)
    steps, discount = check_count(steps, "steps"), read_gamma(gamma)
    if not is_traced(discount) and discount.complement == 0:
        raise ValueError(
            "optimize_policy needs gamma < 1, because normalised occupancy is undefined at 1. "
            "Use a gamma just below it, or jaxmdp.solve for the best total reward."
        )
    _check_method(optimizer, natural, policy)
    mdp = in_default_float(mdp)
    params = _first_params(mdp, policy, params, start)
    table = jax.ShapeDtypeStruct(mdp.kernel.shape, default_float())
    objective = expected_return if objective is None else objective
    objective = _as_pytree(objective, "objective", mdp, 0.5, table)
    landscape = Landscape(mdp, discount, objective, _as_pytree(policy, "policy", params))
    ascent = Ascent(landscape, _as_pytree(record, "record", table), optimizer, bool(natural))
    position = _first_position(ascent, params, start)

    if is_traced(ascent, position) or is_staged():
        position, trace = ascent.run(position, steps)
    else:
        position, trace = _advance_in_stages(ascent, position, steps)
    final_policy, value, occupancy = _arrive(landscape, position.params)
    result = Optimization(
        final_policy,
        position.params,
        value,
        occupancy,
        trace.history,
        trace.records,
        position.optimizer_state,
    )
    if has_failed(value):
        raise _failure(landscape, result)
    if not is_traced(value):
        return result
    spoiled = poison(result._replace(optimizer_state=None), ~jnp.isnan(value))
    return spoiled._replace(optimizer_state=result.optimizer_state)


def _check_method(optimizer: Any, natural: bool, policy: Any) -> None:
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer must be an optax optimiser, such as optax.adam(0.1), not {optimizer!r}."
        )
    if natural and policy is not None:
        raise ValueError(
            "natural=True has a closed form only for a table of logits. Leave out policy, or use "
            "an optimiser that estimates curvature, such as optax.lbfgs()."
        )
    if natural and optimizer is not None and _estimates_curvature(optimizer):
        raise ValueError(
            "L-BFGS estimates curvature from true gradients, so natural ones would lead it "
            "downhill. Leave out natural=True, or use it with optax.sgd."
        )
    if policy is not None and not callable(policy):
        raise TypeError(
            f"policy must be a function, not {type(policy).__name__}. "
            "To begin from given logits, pass them as params."
        )


def _estimates_curvature(optimizer: optax.GradientTransformation) -> bool:
    def is_lbfgs(node: Any) -> bool:
        return isinstance(node, optax.ScaleByLBFGSState)

    state = jax.eval_shape(optimizer.init, np.zeros((1, 1), default_float()))
    return any(map(is_lbfgs, jax.tree.leaves(state, is_leaf=is_lbfgs)))


def _as_pytree(function: Any, name: str, *examples: PyTree) -> Any:
    """`function` as an argument for `jit`. The arrays of a `Partial` are traced, not compiled."""
    if function is None:
        return None
    if not callable(function):
        raise TypeError(f"{name} must be a function, not {type(function).__name__}.")
    given = function if isinstance(function, Partial) else Partial(function)

    def use(inner: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        return inner(*given.args, *arguments, **given.keywords)

    return Partial(current(given.func, use, *examples), *given.args, **given.keywords)


def _first_params(mdp: MDP, policy: Any, params: PyTree, start: Optimization | None) -> PyTree:
    if start is None:
        return _read_params(mdp, policy, params)
    if not isinstance(start, Optimization):
        raise TypeError(
            f"start must be a result of optimize_policy, not {type(start).__name__}. "
            "To begin from given parameters, pass them as params."
        )
    if params is not None:
        raise ValueError("Pass params to begin afresh or start to go on, but not both.")
    return _read_params(mdp, policy, start.params)


def _first_position(ascent: Ascent, params: PyTree, start: Optimization | None) -> Position:
    fresh = ascent.begin(params)
    if start is None:
        return fresh
    position = Position(fresh.params, start.optimizer_state)
    if jax.tree.structure(position) != jax.tree.structure(fresh):  # type: ignore[operator]
        raise ValueError(
            "start was made by a different optimizer. Pass the same one again, or pass "
            "params=start.params to change it."
        )
    return position


def _read_params(mdp: MDP, policy: Any, params: PyTree) -> PyTree:
    if policy is not None:
        leaves = jax.tree.leaves(params)
        if not leaves or not all(is_float(jnp.asarray(leaf)) for leaf in leaves):
            raise TypeError("A policy function needs params, a pytree of floats to begin from.")
        return params
    params = aligned(params, "params", mdp.labels, "SA")
    logits = np.zeros(mdp.kernel.shape) if params is None else as_floats(params, "params")
    hint = "Without a policy function, they are the logits."
    check_shape(logits, "params", mdp.kernel.shape, hint=hint)
    xp = namespace(logits, mdp.parts.legal)
    logits = xp.where(xp.asarray(mdp.parts.legal) > 0, logits, 0)
    valid = require(
        xp.isfinite(logits),
        lambda s, a: (
            f"params is {logits[s, a]} for {mdp.labels.action(a)} in {mdp.labels.state(s)}. "
            "A logit must be finite, or no gradient could move it."
        ),
        about=logits,
    )
    return to_device(poison(logits, valid))


def _advance_in_stages(ascent: Ascent, position: Position, steps: int) -> tuple[Position, Trace]:
    """Return to Python now and then, to show progress and to let an interrupt through."""
    length = int(np.clip(_STAGE_WORK // ascent.landscape.mdp.kernel.size, 1, _LONGEST_STAGE))
    carry, done, count, traces = ascent.set_out(position), 0, min(1, steps), []
    with progress_bar("optimize_policy", steps) as bar:
        while True:
            began = time.perf_counter()
            carry, trace = ascent.advance(carry, length, count)
            if is_traced(carry, trace):
                # A function closed over a tracer, as an optimiser does over a traced rate.
                return ascent.run(position, steps)
            traces.append(jax.tree.map(lambda leaf, n=count: np.asarray(leaf)[:n].copy(), trace))
            done += count
            if done == steps or has_failed(traces[-1].history):
                break
            bar.set_postfix_str(f"objective {traces[-1].history[-1]:.6g}", refresh=False)
            bar.update(count)
            count = min(_next_count(count, time.perf_counter() - began), length, steps - done)
    return carry[0], jax.device_put(jax.tree.map(lambda *parts: np.concatenate(parts), *traces))


def _next_count(count: int, seconds: float) -> int:
    """By the clock, since a step's cost depends on how fast the chain mixes, not only its size."""
    growth = _STAGE_SECONDS / max(seconds, _STAGE_SECONDS / _FASTEST_GROWTH)
    return max(1, int(count * growth))


@entry_point
def _arrive(landscape: Landscape, params: PyTree) -> tuple[PerAction, Scalar, PerAction]:
    point = landscape.at(params)
    return point.policy, point.value, point.occupancy


def _failure(landscape: Landscape, result: Optimization) -> ValueError:
    mdp = landscape.mdp
    if not mdp.is_valid:
        return numerical_failure(mdp)
    # Given concrete arguments, an objective can say for itself what is wrong with it.
    uniform = np.full(mdp.kernel.shape, 1 / mdp.parts.rewards.size)
    landscape.objective(mdp, np.float64(landscape.discount.given), jnp.asarray(uniform))
    step = int(np.isnan(np.append(result.history, np.nan)).argmax())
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
