"""The best reward per step, by multichain policy iteration. The search runs in float64.

A policy that no action improves in gain, then in bias, then in the term after, has the best gain
in every state, and the best bias of all the policies that do.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmdp._src.average.classes import Classes
from jaxmdp._src.average.limit import Anchored, LimitingMatrix, with_good_anchors
from jaxmdp._src.average.long_run import finish, is_free_of_underflow, long_run_failure
from jaxmdp._src.average.long_run_derivatives import Inputs, Terms
from jaxmdp._src.average.ranking import Ranker
from jaxmdp._src.bellman.dead_ends import avoiding_dead_ends
from jaxmdp._src.bellman.operator import Bellman
from jaxmdp._src.bellman.problem import TO_BE_FOUND, Problem
from jaxmdp._src.bellman.stopping import Stopping
from jaxmdp._src.control.optimum import discounted_policy
from jaxmdp._src.model import MDP, Model, read_gamma
from jaxmdp._src.model.policy import even_over
from jaxmdp._src.support.checks import ConvergenceError, has_failed, poison
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.float64 import in_float64
from jaxmdp._src.support.reductions import all_of, any_of, max_norm
from jaxmdp._src.support.summary import result
from jaxmdp._src.support.types import Actions, Count, Flag, Input, PerAction, PerState

_WARM_GAMMA = 1 - 2**-17
"""The search starts from this γ's optimal policy. A poor one can wander too long to evaluate."""
_FINEST_TIE, _FINEST_AFTER_CYCLE = 1e-13, 1e-15
"""Float64's own arithmetic is coarser than the rounding of a float64 model."""
_TIE_WIDTHS = 1, 4, 16, 64, 1 / 16, 1e-3, 1e-6, 1e-9
"""In roundings, after each cycle of policies. A cycle means that a lead lies at the edge of a tie.
Mostly it is rounding that has added up along a loop, so ties are widened before they are narrowed.
"""


@result(gain="S", bias="S", distribution="S", policy="S A", actions="S")
class AverageSolution(NamedTuple):
    """The best long run: V* = gain / (1 − γ) + bias + O(1 − γ).

    Attributes:
        gain: (S,) the reward per step from each state, and −inf where no policy avoids dead ends.
        bias: (S,) the total by which rewards exceed the gain, and −inf where the gain is.
        distribution: (S,) the share of time spent in each state, from the model's `initial`.
        policy: (S, A) one-hot probabilities. The three fields above are this policy's.
        actions: (S,) the same policy as integers.
        converged: false only with `max_steps`, if they ran out or rounding hid the best action.
        steps: how many policies were tested for an improvement.

    Example:
        >>> import jaxmdp as jm
        >>> jm.solve_average(jm.MDP([[[1.0]] * 2], [[1, 3]])).actions.tolist()
        [1]
    """

    gain: PerState
    bias: PerState
    distribution: PerState
    policy: PerAction
    actions: Actions
    converged: Flag
    steps: Count


def solve_average(mdp: MDP, *, max_steps: Input = None) -> AverageSolution:
    """A policy with the best gain g from every state and, among those, the best bias h.

    They satisfy g = max_a P g, and g + h = max_a (r + P h) over the actions that keep g. The model
    may be periodic and multichain. Derivatives are those of `average_reward` at the policy found.

    Args:
        mdp: the model.
        max_steps: the most policies to test. If they run out, the last comes back with `converged`
            false.

    Returns:
        An `AverageSolution`.

    Raises:
        TypeError: if the model has no actions.
        ConvergenceError: if the result overflows, or rounding hides which action is best.

    Example:
        Both actions of state 0 gain 1 a step, but the first collects 2 on the way.

        >>> import jaxmdp as jm
        >>> best = jm.solve_average(jm.MDP([[[0, 1], [1, 0]], [[0, 1], [0, 1]]], [[2, 1], [1, 1]]))
        >>> best.gain.tolist(), best.bias.tolist(), best.actions.tolist()
        ([1.0, 1.0], [1.0, 0.0], [0, 0])
    """
    problem = Problem.read(mdp, 1.0, TO_BE_FOUND)
    solution, gave_up = _solve_average(problem, Stopping.read(None, max_steps))
    if has_failed(solution.gain):
        if gave_up:
            raise ConvergenceError(
                f"Policy iteration was still changing actions after {solution.steps} steps, as "
                "rounding hides which is best. Pass max_steps to get the last policy."
            )
        raise problem.underflow_failure() or long_run_failure(mdp)
    return solution


@entry_point
def _solve_average(problem: Problem, stopping: Stopping) -> tuple[AverageSolution, Flag]:
    problem, model = problem.prepare(), problem.model
    kernel, rewards, legal = model.kernel, model.parts.rewards, model.action_mask
    doomed = jnp.zeros(model.num_states, bool)
    if problem.may_have_dead_ends:
        doomed, safe = avoiding_dead_ends(kernel, legal, model.dead_ends)
        # In a doomed state all actions are equally bad, so it is left only its first.
        first = jnp.arange(model.num_actions) == legal.argmax(axis=1)[:, None]
        legal = jnp.where(doomed[:, None], first, safe)
    ranker = Ranker(kernel, rewards, legal, jnp.asarray(max(stopping.epsilon, _FINEST_TIE)))
    end, actions, converged, steps = in_float64(
        _iterate, ranker, _warm_start(model, legal), model.initial, stopping.max_steps, chunk=1
    )
    gave_up = all_of(jnp.isfinite(end.result[0])) & ~converged & (stopping.max_steps is None)
    inputs = Inputs(kernel, actions, model.initial, rewards)
    is_usable = model.is_valid & stopping.is_valid & ~gave_up
    if problem.may_underflow:
        # Where gains differ, a lost move of any action might lead to a better one.
        gain = end.result[0]
        is_level = jnp.ptp(gain) <= 1e-6 * jnp.abs(gain).max()
        is_usable &= is_level | ~problem.underflow(even_over(model.action_mask)).has_occurred()
        is_usable &= is_free_of_underflow(problem, actions, end.classes)
    (gain, bias, distribution), valid = finish(end.result, inputs, end.classes, doomed, is_usable)
    policy = jax.nn.one_hot(actions, model.num_actions, dtype=float)
    policy, actions, converged = poison((policy, actions, converged), valid)
    return AverageSolution(gain, bias, distribution, policy, actions, converged, steps), gave_up


def _warm_start(model: Model, legal: PerAction) -> Actions:
    discount = read_gamma(_WARM_GAMMA).checked()
    bellman = Bellman(model.kernel, model.parts.rewards, discount, legal, model.terminal)
    return in_float64(discounted_policy, bellman, chunk=1)


class _Progress(NamedTuple):
    evaluated: Anchored[Terms]
    actions: Actions
    improved: Actions
    checkpoint: Actions
    """The policy at the last step that was a power of 2. Meeting it again means a cycle (Brent)."""
    cycles: Count
    evaluations: Count


def _iterate(
    ranker: Ranker, actions: Actions, initial: PerState, max_steps: Count | None
) -> tuple[Anchored[Terms], Actions, Flag, Count]:
    """The last policy's evaluation, its actions, whether it is optimal, and the steps taken."""
    zeros = jnp.zeros_like(initial)
    step_limit = 1000 + 10 * len(actions) if max_steps is None else max_steps

    def advance(state: _Progress) -> _Progress:
        actions, count = state.improved, state.evaluations + 1
        width = jnp.array(_TIE_WIDTHS).at[state.cycles].get(mode="clip")
        epsilon = jnp.maximum(width * ranker.epsilon, _FINEST_AFTER_CYCLE)

        def read(limit: LimitingMatrix) -> tuple[Terms, Actions]:
            improved, gain, bias = replace(ranker, epsilon=epsilon).improve(actions, limit)
            is_last = all_of(improved == actions) | (count > step_limit)
            return [gain, bias, lax.cond(is_last, limit.push, jnp.zeros_like, initial)], improved

        (terms, improved), classes, stationary = with_good_anchors(
            read, ([zeros] * 3, actions), ranker.kernel, actions, state.evaluated.stationary
        )
        is_cycling = all_of(improved == state.checkpoint)
        is_cycling |= (count > 1) & _is_worse(terms, state.evaluated.result)
        return _Progress(
            Anchored(terms, classes, stationary),
            actions,
            improved,
            jnp.where(count & (count - 1) == 0, improved, state.checkpoint),
            state.cycles + is_cycling,
            count,
        )

    def goes_on(state: _Progress) -> Flag:
        has_changed = any_of(state.improved != state.actions) | (state.evaluations == 0)
        is_sound = all_of(jnp.isfinite(state.evaluated.result[0]))
        is_sound &= state.cycles <= 2 * len(_TIE_WIDTHS)
        return has_changed & is_sound & (state.evaluations <= step_limit)

    no_classes = Classes(zeros > 0, zeros > 0, actions)
    nothing = Anchored([zeros] * 3, no_classes, zeros)
    start = _Progress(nothing, actions, actions, actions, jnp.int32(0), jnp.int32(0))
    end = lax.while_loop(goes_on, advance, start)
    converged = all_of(end.improved == end.actions) & (end.evaluations <= step_limit)
    return end.evaluated, end.actions, converged, jnp.minimum(end.evaluations, step_limit)


def _is_worse(new: Terms, old: Terms) -> Flag:
    """Whether a bias fell though no gain rose. Only rounding can lead to such a policy."""
    has_fallen = new[1] < old[1] - 1e-6 * max_norm(old[1])
    return any_of(has_fallen) & all_of(new[0] <= old[0] + _FINEST_TIE * jnp.abs(old[0]))
