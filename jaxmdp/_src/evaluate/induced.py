"""The reward process that a policy makes of a decision process."""

import jax.numpy as jnp

from jaxmdp._src.bellman.problem import Problem
from jaxmdp._src.model import MDP, MRP
from jaxmdp._src.model.labels import Labels
from jaxmdp._src.model.parts import Parts
from jaxmdp._src.model.underflow import keeping_lost_moves
from jaxmdp._src.support.arrays import is_integer
from jaxmdp._src.support.derivatives import with_derivative
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.subnormal import at_least_subnormal
from jaxmdp._src.support.types import Input


def induced_mrp(mdp: MDP, policy: Input) -> MRP:
    """The MRP with P(s' | s) = Σ_a π(a | s) P(s' | s, a), and the rewards averaged likewise.

    Args:
        mdp: the model.
        policy: probabilities (S, A), a `Softmax` or actions (S,).

    Returns:
        An `MRP`, stored as the MDP is: a sparse or function model stays one.

    Raises:
        ValueError: if the policy is not a distribution, or takes a masked action.

    Example:
        >>> import jaxmdp as jm
        >>> jm.induced_mrp(jm.MDP([[[1.0]] * 2], [[1, 3]]), [[0.5, 0.5]])
        MRP(1 state, dense; rewards [2])
    """
    problem = Problem.read(mdp, 1.0, policy, needs_actions=True)  # The MRP may be used at γ = 1.
    parts = _induce(problem)
    problem.verified(parts.rewards)
    return MRP.of(parts, Labels(mdp.state_labels, None, mdp.time_limit))


@entry_point
def _induce(problem: Problem) -> Parts:
    problem, parts = problem.prepare(), problem.model.parts
    if is_integer(problem.policy):
        kernel = (
            parts.kernel if problem.model.num_actions == 1 else parts.kernel.select(problem.policy)
        )
    else:
        weights = problem.probabilities
        if problem.lost_actions is not None:
            weights = with_derivative(at_least_subnormal(weights, problem.lost_actions), weights)
        kernel = keeping_lost_moves(type(parts.kernel).merge, parts.kernel, weights)
    rewards = problem.finish(problem.rewards)[:, None]
    return parts._replace(
        kernel=kernel, rewards=rewards, payoffs=None, own_rewards=None, legal=jnp.ones_like(rewards)
    )
