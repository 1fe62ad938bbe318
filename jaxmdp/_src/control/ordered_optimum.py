"""V* of a nearly acyclic model, from its components in turn, with a proof for every state.

Taking the advantages of V as rewards gives a model whose optimal values are V* − V. The same search
solves that model, with each advantage raised by its rounding and a little more. If no action gains
on the result U, then |V* − V| ≤ U, however long any policy lives. At γ = 1 that also shows that no
loop of tied actions could do better by never ending.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmdp._src.bellman.bounds import SAFETY
from jaxmdp._src.bellman.operator import Bellman
from jaxmdp._src.bellman.stopping import Stopping
from jaxmdp._src.control import search_tuning as tuning
from jaxmdp._src.control.components_in_turn import iterate_in_turn
from jaxmdp._src.control.optimality import optimal_actions
from jaxmdp._src.control.optimum import Job, Optimum, Status, tables_from
from jaxmdp._src.control.search_state import DONE, Search
from jaxmdp._src.kernels.components import Components, Graph
from jaxmdp._src.linear.accuracy import ENTRY_TOLERANCE, TOLERANCE
from jaxmdp._src.support.reductions import all_of, any_of, max_norm, max_of
from jaxmdp._src.support.types import Actions, Count, Flag, PerAction, PerState, Scalar

_LEAST_LEAK = 1e-150
_SLACK = 1e-17
"""The little more, as a share of each state's gross."""
_VALUES, _GROSS, _ERROR, _OVER = map(np.int32, range(4))


class Proven(NamedTuple):
    values: PerState
    policy: Actions
    advantages: PerAction
    noise: PerAction
    gross: PerState
    bound: Scalar
    steps: Count
    is_certified: Flag


def is_nearly_acyclic(bellman: Bellman) -> Flag:
    size = bellman.kernel.shape[0]
    order = Components.of(Graph.of(bellman.kernel, 1.0 * bellman.legal), size)
    return (order.ends - order.firsts).max() <= tuning.LARGEST_COMPONENT * size


def ordered_optimum(job: Job) -> tuple[Optimum, Flag]:
    """An optimum, and whether it was proved. Only the first stage of a search makes the attempt."""
    assert job.start is not None
    bellman, stopping, is_due = job.normalized, job.stopping, job.start.steps == 0
    if job.dead_ends is not None:
        is_due &= ~any_of(job.dead_ends)
    values, policy, advantages, noise, gross, bound, steps, is_proven = _prove(
        bellman, stopping, is_due
    )
    if stopping.tol is not None:
        is_proven &= bound <= stopping.tol
    end = Search(values, advantages, policy, policy, gross, jnp.zeros(()), DONE, steps)
    status = Status(job.start, steps, bound, jnp.int32(-1), is_proven, is_proven)
    optimal, safe = optimal_actions(bellman, end, noise), bellman.legal if job.may_doom else None
    return Optimum(
        *tables_from(bellman, end), optimal, safe, is_proven, is_proven, status
    ), is_proven


def _prove(bellman: Bellman, stopping: Stopping, is_due: Flag) -> Proven:
    discount, legal, (size, num_actions) = bellman.discount, bellman.legal, bellman.kernel.shape
    weights = discount.gamma * legal / (1 if bellman.row_sums is None else bellman.row_sums)
    graph = Graph.of(bellman.kernel, weights)
    order = Components.of(graph, size)
    stays = (jnp.diff(graph.starts) == 0).reshape(legal.shape) & (bellman.rewards == 0)
    graph = graph.in_order(order)
    leak, paid = jnp.maximum(discount.complement, _LEAST_LEAK), bellman.masked(bellman.rewards)
    has_both_signs = any_of(legal & (paid > 0)) & any_of(legal & (paid < 0))
    # The noise is that of the caller's float, so the advantages are magnified to match it.
    coarseness = stopping.epsilon / float(np.finfo(np.float64).eps)

    def raised(found: Proven) -> PerAction:
        """Rewards whose best total bounds the model's rounding, and the magnified error."""
        is_own = jnp.arange(num_actions)[None] == found.policy[:, None]
        gains = jnp.where(is_own, jnp.abs(found.advantages), found.advantages)
        doubt = found.noise / (2 * stopping.epsilon + bellman.arithmetic_error)
        solving = coarseness * (gains + bellman.arithmetic_error * doubt)
        return jnp.maximum(solving, gains + found.noise)

    def slack(found: Proven) -> PerAction:
        """Staying put for nothing is harmless where the value is not negative."""
        is_harmless = stays & (found.values >= 0)[:, None]
        return jnp.where(is_harmless, 0, coarseness * _SLACK * found.gross[:, None])

    def advance(state: tuple[Count, PerAction, Proven, PerState]) -> tuple:
        """The three searches share a loop, so that their code is compiled once."""
        stage, rewards, found, _ = state
        x, policy, steps = iterate_in_turn(graph, order, leak, rewards, found.policy)

        def with_values() -> Proven:
            noise = bellman.rounding(x, stopping.epsilon)
            return Proven(
                x, policy, bellman.advantages(x), noise, jnp.abs(x), leak, steps, steps > 0
            )

        found = lax.cond(stage == _VALUES, with_values, lambda: found)
        gross = jnp.where(stage == _GROSS, x, found.gross)
        found = found._replace(gross=gross, is_certified=steps > 0)
        stage = jnp.where(steps > 0, stage + 1 + ((stage == _VALUES) & ~has_both_signs), _OVER)
        is_own = jnp.arange(num_actions)[None] == found.policy[:, None]
        rewards = lax.switch(
            stage - _GROSS,
            [
                lambda: jnp.where(is_own, jnp.abs(paid), -jnp.inf),
                lambda: bellman.masked(raised(found) + slack(found)),
                lambda: rewards,
            ],
        )
        return stage, rewards, found, x

    zeros, actions = jnp.zeros(size), jnp.zeros(size, jnp.int32)
    nothing = Proven(zeros, actions, paid, paid, zeros, leak, jnp.int32(0), jnp.bool_(False))
    start = jnp.where(is_due, _VALUES, _OVER), paid, nothing, zeros
    _, rewards, found, error = lax.while_loop(lambda state: state[0] < _OVER, advance, start)

    largest, error = max_of(error), jnp.maximum(error, 0)
    gains = bellman.advantages(error, rewards - slack(found) / 2)
    allowed = jnp.minimum(
        ENTRY_TOLERANCE * found.gross, TOLERANCE[stopping.dtype] * max_norm(found.values)
    )
    is_certified = found.is_certified & all_of(~legal | (gains <= 0))
    is_certified &= all_of(error <= coarseness * allowed) & (max_of(found.gross) < 1e100)
    bound = SAFETY * largest + (stopping.epsilon + 2e-16) * max_norm(found.values)
    return found._replace(bound=bound, is_certified=is_certified)
