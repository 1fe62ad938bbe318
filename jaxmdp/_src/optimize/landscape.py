"""An objective as a function of a policy's parameters, and its gradient in closed form.

Take the objective's slope g = ∂f/∂ρ as a reward, and let A be the policy's advantages under it.
The gradient in the logits is then ρ(s, a) A(s, a), and the natural gradient is A itself.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import PyTree

from jaxmdp._src.bellman.problem import Evaluator, Problem, average
from jaxmdp._src.linear import Discount, System, solve, solve_and_keep
from jaxmdp._src.model import MDP
from jaxmdp._src.model.gamma import remembering
from jaxmdp._src.model.policy import softmax_policy
from jaxmdp._src.optimize.occupancy_objectives import Objective
from jaxmdp._src.support.checks import check_shape, poison
from jaxmdp._src.support.derivatives import with_derivative
from jaxmdp._src.support.types import PerAction, PerState, Scalar, pytree

_CENTRE_BELOW = 5e-3
"""With 1 − γ under this, values so outgrow advantages that they are worth centring."""


Solved = tuple[PerState, PerState]
"""The visits and the values that a point's two linear solves found."""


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

        guesses = guess or (None, None)
        visits, factors = solve_and_keep(system, self.mdp.initial, transpose=True, guess=guesses[0])
        visits = with_derivative(jnp.maximum(visits, 0), visits)
        occupancy = discount.complement * visits[:, None] * evaluator.probabilities
        occupancy = evaluator.finish(occupancy, ~discount.is_one)

        value, slope = jax.value_and_grad(self._objective)(occupancy)
        value = poison(value, jnp.isfinite(value) & jnp.isfinite(occupancy).all())
        evaluate = partial(solve, system, guess=guesses[1], factors=factors)
        advantages, values = _advantages(evaluator, evaluate, occupancy, slope)
        [gradient] = pull_back(occupancy * advantages)
        return Point(policy, occupancy, value, gradient, advantages, (visits, values))

    def loss(self, params: PyTree) -> Scalar:
        """Minus the objective, for a line search to differentiate once."""
        point = self.at(lax.stop_gradient(params))
        return -with_derivative(point.value, optax.tree.vdot(point.gradient, params))

    def _logits(self, params: PyTree) -> PerAction:
        if self.logits_of is None:
            return params
        logits = jnp.asarray(self.logits_of(params), float)
        hint = "It gives the logits of every state at once: use jax.vmap over the states."
        check_shape(logits, "policy(params)", self.mdp.kernel.shape, hint=hint)
        return logits

    def _objective(self, occupancy: PerAction) -> Scalar:
        with remembering(self.discount):
            value = jnp.asarray(self.objective(self.mdp, self.discount.given, occupancy), float)
        check_shape(value, "The objective", (), hint="Sum it to one number.")
        return value


def _advantages(
    evaluator: Evaluator,
    evaluate: Callable[[PerState], PerState],
    occupancy: PerAction,
    rewards: PerAction,
) -> tuple[PerAction, PerState]:
    """The advantages under `rewards`, 0 wherever the policy has no say, and the values."""
    model, policy = evaluator.model, evaluator.probabilities
    # A slope such as that of ρ log ρ is infinite at 0, where its product with ρ tends to 0.
    is_moot = ~model.action_mask | (occupancy == 0) & ~jnp.isfinite(rewards)
    rewards = jnp.where(is_moot, 0, rewards)
    # Taking a constant from every reward changes no advantage, and keeps the values small.
    is_far_sighted = evaluator.discount.complement < _CENTRE_BELOW
    rewards -= jnp.where(is_far_sighted, (occupancy * rewards).sum(), 0)

    values = evaluate(average(policy, rewards))
    table = rewards + evaluator.discount.gamma * model.kernel.expect(values)
    # Measured from the likeliest action, that action's own tiny advantage survives rounding.
    table -= average(policy.argmax(axis=1), table)[:, None]
    table -= average(policy, table)[:, None]
    return jnp.where(model.action_mask & ~model.terminal[:, None], table, 0), values
