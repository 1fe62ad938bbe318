"""A differentiable solver for finite Markov reward and decision processes, on JAX."""

from jaxmdp import examples
from jaxmdp.control.solution import Solution
from jaxmdp.control.solve import solve
from jaxmdp.evaluation.backups import backup, greedy_policy, optimal_backup
from jaxmdp.evaluation.evaluate import Evaluation, evaluate
from jaxmdp.evaluation.induced import induced_mrp
from jaxmdp.evaluation.monte_carlo import Estimate, monte_carlo, sample_occupancy
from jaxmdp.evaluation.occupancy import (
    occupancy,
    state_distribution,
    state_occupancy,
    successor_matrix,
)
from jaxmdp.evaluation.returns import discounted_return, returns, truncation_horizon
from jaxmdp.evaluation.rollout import Rollout, rollout
from jaxmdp.evaluation.sweep import sweep
from jaxmdp.evaluation.values import action_values, advantages, expected_return, values
from jaxmdp.interop import from_gymnasium, from_table, to_frame
from jaxmdp.model import MDP, MRP, Sparse
from jaxmdp.model.policy import policy_from_occupancy, softmax_policy
from jaxmdp.support.checks import ConvergenceError

__all__ = [
    "MDP",
    "MRP",
    "ConvergenceError",
    "Estimate",
    "Evaluation",
    "Rollout",
    "Solution",
    "Sparse",
    "action_values",
    "advantages",
    "backup",
    "discounted_return",
    "evaluate",
    "examples",
    "expected_return",
    "from_gymnasium",
    "from_table",
    "greedy_policy",
    "induced_mrp",
    "monte_carlo",
    "occupancy",
    "optimal_backup",
    "policy_from_occupancy",
    "returns",
    "rollout",
    "sample_occupancy",
    "softmax_policy",
    "solve",
    "state_distribution",
    "state_occupancy",
    "successor_matrix",
    "sweep",
    "to_frame",
    "truncation_horizon",
    "values",
]
