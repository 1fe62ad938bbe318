"""The best reward per step, by policy iteration on the first three terms of V near γ = 1.

A policy that no action improves in gain, then in bias, then in the term after, has the best gain
in every state, and the best bias of all the policies that do. The search runs in float64.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmdp._src.average.limit import Classes, Limit
from jaxmdp._src.average.long_run import AverageReward, long_run, long_run_failure
from jaxmdp._src.average.ranking import improve
from jaxmdp._src.bellman.operator import Chooser
from jaxmdp._src.bellman.problem import Problem, average
from jaxmdp._src.bellman.stopping import Stopping
from jaxmdp._src.control.search import Control, first_policy, search
from jaxmdp._src.model import MDP, Model, read_gamma
from jaxmdp._src.model.process import check_model, in_default_float
from jaxmdp._src.support.checks import ConvergenceError, has_failed, poison
from jaxmdp._src.support.derivatives import with_derivative
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.float64 import in_float64
from jaxmdp._src.support.summary import result
from jaxmdp._src.support.types import Actions, Count, Flag, Input, PerAction, PerState, Scalar

_WARM_GAMMA = 1 - 2**-13
"""The search starts from this γ's optimal policy. A poor one can wander too long to evaluate."""


@result(gain="S", bias="S", distribution="S", policy="S A", actions="S")
class AverageSolution(NamedTuple):
    """V* = gain / (1 − γ) + bias + O(1 − γ). The first three fields are those of the policy."""

    gain: PerState
    bias: PerState
    distribution: PerState
    policy: PerAction
    """One-hot."""
    actions: Actions
    converged: Flag
    steps: Count
    """How many policies were tested for an improvement."""


def solve_average(mdp: MDP, *, max_steps: Input = None) -> AverageSolution:
    """A policy with the best gain from every state and, among those, the best bias.

    The model may be periodic and multichain. Derivatives are those of `average_reward` at the
    policy found. If `max_steps` run out, the last policy comes back with `converged` false.

    Here both actions gain 1 a step, but the first collects 2 on the way:

    >>> import jaxmdp as jm
    >>> solution = jm.solve_average(jm.MDP([[[0, 1], [1, 0]], [[0, 1], [0, 1]]], [[2, 1], [1, 1]]))
    >>> solution.gain.tolist(), solution.bias.tolist(), solution.actions.tolist()
    ([1.0, 1.0], [1.0, 0.0], [0, 0])
    """
    check_model(mdp, needs_actions=True)
    solution, gave_up = _solve_average(in_default_float(mdp), Stopping.read(None, max_steps))
    if has_failed(solution.gain):
        if gave_up:
            raise ConvergenceError(
                f"Policy iteration was still changing actions after {solution.steps} steps, as "
                "rounding hides which is best. Pass max_steps to get the last policy."
            )
        raise long_run_failure(mdp)
    return poison(solution, mdp.check_long_run() & mdp.check_long_run(solution.actions))


@entry_point
def _solve_average(model: Model, stopping: Stopping) -> tuple[AverageSolution, Flag]:
    discount, chooser = read_gamma(_WARM_GAMMA).checked(), Chooser.of(model, None)
    control = Control(model.kernel, model.parts.rewards, discount, chooser, stopping, "auto")
    end = in_float64(_iterate, control, model.initial, chunk=1)
    actions, converged, is_sound, steps = end.actions, end.is_stable, end.is_sound, end.steps
    result = with_derivative(end.result, long_run(Problem(model, read_gamma(1.0), actions)))
    policy = jax.nn.one_hot(actions, model.num_actions, dtype=float)
    gave_up = is_sound & ~converged & (stopping.max_steps is None)
    usable = is_sound & ~gave_up & stopping.is_valid & jnp.isfinite(jnp.stack(result)).all()
    solution = AverageSolution(
        result.gain, result.bias, result.distribution, policy, actions, converged, steps
    )
    return poison(solution, usable)._replace(steps=steps), gave_up


class _State(NamedTuple):
    actions: Actions
    result: AverageReward
    proposal: Actions
    checkpoint: Actions
    """The policy at the last step that was a power of 2. Meeting it again means a cycle."""
    epsilon: Scalar
    """The relative error of the inputs, within which actions tie."""
    is_stable: Flag
    is_sound: Flag
    is_spent: Flag
    """Whether the steps had run out, so that `actions` were evaluated but not tested."""
    steps: Count


def _iterate(control: Control, initial: PerState) -> _State:
    kernel = control.kernel

    def advance(state: _State) -> _State:
        actions, is_spent = (
            state.proposal,
            state.steps >= control.stopping.limit(control.step_limit),
        )
        limit = Limit.of(kernel, actions, Classes.of(kernel, actions), is_alone=True)
        terms = limit.expansion(average(actions, control.rewards), 3)
        proposal, is_sound = improve(control, actions, limit, terms[1:], state.epsilon)
        steps = state.steps + (~is_spent).astype(jnp.int32)
        # A small loss that passes for a tie can grow under the next policy, and be undone there.
        is_cycling = (proposal == state.checkpoint).all()
        return _State(
            actions,
            AverageReward(terms[0], terms[1], limit.push(initial)),
            proposal,
            jnp.where(steps & (steps - 1) == 0, proposal, state.checkpoint),
            jnp.where(is_cycling, state.epsilon / 16, state.epsilon),
            is_sound & ~is_spent & (proposal == actions).all(),
            is_sound | is_spent,
            is_spent,
            steps,
        )

    zeros, no_steps, no = jnp.zeros(kernel.shape[0]), jnp.int32(0), jnp.bool_(False)
    warm = search(control, zeros, first_policy(control), no_steps, jnp.int32(control.step_limit))
    epsilon, is_sound = jnp.float64(control.stopping.epsilon), jnp.isfinite(control.rewards).all()
    nothing, actions = AverageReward(zeros, zeros, zeros), warm.policy
    start = _State(actions, nothing, actions, actions, epsilon, no, is_sound, no, no_steps)
    return lax.while_loop(lambda s: ~s.is_stable & s.is_sound & ~s.is_spent, advance, start)
