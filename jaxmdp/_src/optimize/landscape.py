"""An objective as a function of a policy's parameters, and its gradient in closed form.

Take the objective's slope g = ∂f/∂ρ as a reward, and let A be the policy's advantages under it.
The gradient in the logits is then ρ(s, a) A(s, a), and the natural gradient is A itself. In the
policy's own entries it is ρ(s) A(s, a), up to a constant in each state.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import PyTree

from jaxmdp._src.bellman.operator import average
from jaxmdp._src.bellman.problem import Problem
from jaxmdp._src.linear import Discount, System, solve, solve_and_keep
from jaxmdp._src.model import MDP
from jaxmdp._src.model.policy import probabilities_of, softmax_of
from jaxmdp._src.optimize.finite_horizon import within_horizon
from jaxmdp._src.optimize.occupancy_objectives import Objective
from jaxmdp._src.optimize.slopes import advantages_from, natural_gradient, value_and_slope
from jaxmdp._src.support.checks import poison
from jaxmdp._src.support.derivatives import is_zero, sparse_jvp, with_derivative
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.types import PerAction, PerState, Scalar, pytree, static

_CENTRE_BELOW = 5e-3
"""With 1 − γ under this, values are so large that rounding them would blur the advantages."""


class Solved(NamedTuple):
    """What a point's two linear solves found. The next point's solves start from it."""

    visits: PerState
    values: PerState
    centre: Scalar
    """What was taken from every reward before `values` were found."""


class Point(NamedTuple):
    """What is known at one set of parameters. Under `jit`, the parts not used cost nothing."""

    policy: PerAction
    occupancy: PerAction
    value: Scalar
    gradient: PyTree
    direction: PyTree
    """The gradient, or the natural gradient if that is to be followed."""
    solved: Any
    """A `Solved`. Within a horizon nothing is solved, and the guess is handed on."""


@pytree
class Landscape:
    """The objective as a function of the parameters."""

    mdp: MDP
    discount: Discount
    objective: Objective
    logits_of: Callable[[PyTree], PerAction] | None
    """None if the parameters are a table."""
    policy_shape: tuple[int, ...] = static()
    horizon: int | None = static()
    is_natural: bool = static()
    is_projected: bool = static()
    """Whether that table holds probabilities, and not logits."""

    def at(self, params: PyTree, guess: Solved | None = None) -> Point:
        logits, pull_back = jax.vjp(self._logits, params)
        policy = params if self.is_projected else softmax_of(self.mdp, logits, self.horizon)
        if self.horizon is None:
            value, occupancy, visits, advantages, solved = self._without_horizon(policy, guess)
        else:
            problem = Problem(self.mdp, self.discount, policy, self.horizon, policy.ndim == 3)
            value, occupancy, visits, advantages = within_horizon(problem.prepare(), self.objective)
            solved = guess
        weights = visits[..., None] if self.is_projected else visits[..., None] * policy
        [gradient] = pull_back(weights * advantages)
        direction = gradient
        if self.is_natural and self.logits_of is None:
            direction = advantages
        elif self.is_natural:
            direction = natural_gradient(self._logits, params, policy, weights, advantages)
        return Point(policy, occupancy, value, gradient, direction, solved)

    @entry_point
    def outcome_at(self, params: PyTree) -> tuple[PerAction, Scalar, PerAction]:
        point = self.at(params)
        return point.policy, point.value, point.occupancy

    def feasible(self, params: PyTree) -> PyTree:
        """The nearest parameters that stand for a policy."""
        if not self.is_projected:
            return params
        legal = jnp.broadcast_to(self.mdp.action_mask, params.shape)
        gaps = jnp.where(legal, params, -jnp.inf)
        # An entry that is over 1 below the largest projects to 0, however far below it is.
        gaps = jnp.maximum(gaps - gaps.max(axis=-1, keepdims=True), -2)
        return jnp.apply_along_axis(optax.projections.projection_simplex, -1, gaps)

    def _without_horizon(self, policy: PerAction, guess: Solved | None) -> tuple:
        """One pass to mix the policy's chain, two solves, and one pass to look ahead."""
        # Without the barriers, XLA would compute the policy again in each kernel that uses it.
        policy = lax.optimization_barrier(probabilities_of(self.mdp, policy))
        problem = Problem(self.mdp, self.discount.checked(), policy)
        discount = problem.discount
        chain = self.mdp.kernel.merge(policy)
        system = System(chain, jnp.zeros(self.mdp.num_states, jnp.int32), discount)

        start = guess and guess.visits
        visits, factors = solve_and_keep(system, self.mdp.initial, transpose=True, guess=start)
        visits = with_derivative(jnp.maximum(visits, 0), visits)
        valid = self.mdp.is_valid & ~discount.is_one & ~self.mdp.dead_ends.any()
        shares = lax.optimization_barrier(poison(discount.complement * visits, valid))
        occupancy = shares[:, None] * policy

        value, slope = value_and_slope(partial(self.objective, self.mdp, self.discount), occupancy)
        evaluate = partial(solve, system, factors=factors)
        advantages, values, centre = _advantages(problem, evaluate, occupancy, slope, guess)
        solved = Solved(visits, values, centre)
        return value, occupancy, shares, advantages, solved

    @jax.jit
    def loss(self, params: PyTree) -> Scalar:
        """Minus the objective, for an optimiser to evaluate and differentiate."""
        return -_value(self, self.feasible(params))

    def _logits(self, params: PyTree) -> PerAction:
        if self.logits_of is None:
            return params
        return jnp.asarray(self.logits_of(params), float)


@jax.custom_jvp
def _value(landscape: Landscape, params: PyTree) -> Scalar:
    return landscape.at(params).value


@partial(_value.defjvp, symbolic_zeros=True)
def _value_jvp(primals: tuple[Landscape, PyTree], tangents: tuple) -> tuple[Scalar, Scalar]:
    """In the parameters the closed form is cheaper than autodiff, and in float32 more accurate."""
    landscape, params = primals
    point, (leaves, structure) = landscape.at(params), jax.tree.flatten(landscape)
    pairs = zip(jax.tree.leaves(point.gradient), jax.tree.leaves(tangents[1]), strict=True)
    terms = [(slope * change).sum() for slope, change in pairs if not is_zero(change)]
    if not all(map(is_zero, changes := jax.tree.leaves(tangents[0]))):
        terms.append(
            sparse_jvp(lambda x: jax.tree.unflatten(structure, x).at(params).value, leaves, changes)
        )
    return point.value, sum(terms[1:], terms[0]).astype(point.value.dtype)


def _advantages(
    problem: Problem,
    evaluate: Callable[..., PerState],
    occupancy: PerAction,
    rewards: PerAction,
    guess: Solved | None,
) -> tuple[PerAction, PerState, Scalar]:
    """The advantages under `rewards`, and the `values` and `centre` of a `Solved`."""
    model, policy = problem.model, problem.policy
    complement = problem.discount.complement
    rewards = lax.optimization_barrier(jnp.where(model.action_mask, rewards, 0))
    # Subtracting the mean reward changes no advantage, and keeps the values small. The amount is
    # capped by what every state earns, so that a huge penalty in one does not swamp the others.
    expected = average(policy, rewards)
    earned = expected if guess is None else guess.centre + complement * guess.values
    most = jnp.maximum(jnp.abs(expected).min(), jnp.abs(earned).min())
    centre = jnp.clip((occupancy * rewards).sum(), -most, most)
    centre = lax.stop_gradient(jnp.where(complement < _CENTRE_BELOW, centre, 0))
    rewards -= centre

    start = guess and guess.values + (guess.centre - centre) / complement
    values = evaluate(average(policy, rewards), guess=start)
    table = rewards + problem.discount.gamma * model.kernel.expect(values)
    return advantages_from(model, policy, lax.optimization_barrier(table)), values, centre
