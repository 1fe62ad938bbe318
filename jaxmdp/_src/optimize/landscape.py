"""An objective as a function of a policy's parameters, and its gradient in closed form.

Take the objective's slope g = ∂f/∂ρ as a reward, and let A be the policy's advantages under it.
The gradient in the logits is then ρ(s, a) A(s, a), and the natural gradient is A itself.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import PyTree

from jaxmdp._src.bellman.operator import average
from jaxmdp._src.bellman.problem import Problem
from jaxmdp._src.linear import Discount, System, solve, solve_and_keep
from jaxmdp._src.model import MDP
from jaxmdp._src.model.policy import softmax_policy
from jaxmdp._src.optimize.occupancy_objectives import Objective
from jaxmdp._src.support.checks import check_shape, poison
from jaxmdp._src.support.derivatives import is_zero, sparse_jvp, with_derivative
from jaxmdp._src.support.types import PerAction, PerState, Scalar, pytree

_CENTRE_BELOW = 5e-3
"""With 1 − γ under this, values so outgrow advantages that they are worth centring."""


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
    advantages: PerAction
    solved: Solved


@pytree
class Landscape:
    mdp: MDP
    discount: Discount
    objective: Objective
    logits_of: Callable[[PyTree], PerAction] | None
    """None if the parameters are the logits."""

    def at(self, params: PyTree, guess: Solved | None = None) -> Point:
        """One pass to mix the policy's chain, two solves, and one pass to look ahead."""
        logits, pull_back = jax.vjp(self._logits, params)
        policy = softmax_policy(self.mdp, logits)
        evaluator = Problem(self.mdp, self.discount, policy).prepare()
        discount = evaluator.discount
        chain = self.mdp.kernel.merge(evaluator.policy)
        system = System(chain, jnp.zeros(self.mdp.num_states, jnp.int32), discount)

        start = guess and guess.visits
        visits, factors = solve_and_keep(system, self.mdp.initial, transpose=True, guess=start)
        visits = with_derivative(jnp.maximum(visits, 0), visits)
        occupancy = discount.complement * visits[:, None] * evaluator.probabilities
        occupancy = evaluator.finish(occupancy, ~discount.is_one & ~self.mdp.dead_ends.any())

        value, slope = jax.value_and_grad(self._objective)(occupancy)
        value = poison(value, jnp.isfinite(value) & jnp.isfinite(occupancy).all())
        evaluate = partial(solve, system, factors=factors)
        advantages, values, centre = _advantages(evaluator, evaluate, occupancy, slope, guess)
        [gradient] = pull_back(occupancy * advantages)
        return Point(policy, occupancy, value, gradient, advantages, Solved(visits, values, centre))

    @jax.jit
    def loss(self, params: PyTree) -> Scalar:
        """Minus the objective, for an optimiser to evaluate and differentiate."""
        return -_value(self, params)

    def _logits(self, params: PyTree) -> PerAction:
        if self.logits_of is None:
            return params
        logits = jnp.asarray(self.logits_of(params), float)
        hint = "It gives the logits of every state at once: use jax.vmap over the states."
        check_shape(logits, "policy(params)", self.mdp.kernel.shape, hint=hint)
        return logits

    def _objective(self, occupancy: PerAction) -> Scalar:
        value = jnp.asarray(self.objective(self.mdp, self.discount, occupancy), float)
        check_shape(value, "The objective", (), hint="Sum it to one number.")
        return value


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
    evaluator: Problem,
    evaluate: Callable[..., PerState],
    occupancy: PerAction,
    rewards: PerAction,
    guess: Solved | None,
) -> tuple[PerAction, PerState, Scalar]:
    """The advantages under `rewards`, 0 where the policy has no say; the values; their centre."""
    model, policy = evaluator.model, evaluator.probabilities
    complement = evaluator.discount.complement
    # A slope such as that of ρ log ρ is infinite at 0, where its product with ρ tends to 0.
    is_ignored = ~model.action_mask | (occupancy == 0) & ~jnp.isfinite(rewards)
    rewards = jnp.where(is_ignored, 0, rewards)
    # Taking their mean from the rewards changes no advantage, and keeps the values small. But no
    # more is taken than every state earns, or a penalty in one state would swamp the others.
    expected = average(policy, rewards)
    earned = expected if guess is None else guess.centre + complement * guess.values
    most = jnp.maximum(jnp.abs(expected).min(), jnp.abs(earned).min())
    centre = jnp.clip((occupancy * rewards).sum(), -most, most)
    centre = lax.stop_gradient(jnp.where(complement < _CENTRE_BELOW, centre, 0))
    rewards -= centre

    start = guess and guess.values + (guess.centre - centre) / complement
    values = evaluate(average(policy, rewards), guess=start)
    table = rewards + evaluator.discount.gamma * model.kernel.expect(values)
    # Measured from the likeliest action, that action's own tiny advantage survives rounding.
    table -= average(policy.argmax(axis=1), table)[:, None]
    table -= average(policy, table)[:, None]
    return jnp.where(model.action_mask & ~model.terminal[:, None], table, 0), values, centre
