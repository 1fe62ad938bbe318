"""A differentiable solver for finite Markov reward and decision processes, on JAX."""

from jaxmdp import examples, plot
from jaxmdp.control.average import AverageSolution, solve_average
from jaxmdp.control.path import DiscountPath, discount_path
from jaxmdp.control.solution import Solution
from jaxmdp.control.solve import solve
from jaxmdp.evaluation.average import AverageReward, average_reward
from jaxmdp.evaluation.backups import backup, greedy_policy, optimal_backup
from jaxmdp.evaluation.evaluate import Evaluation, evaluate
from jaxmdp.evaluation.induced import induced_mrp
from jaxmdp.evaluation.monte_carlo import Estimate, monte_carlo
from jaxmdp.evaluation.occupancy import (
    occupancy,
    state_distribution,
    state_occupancy,
    successor_matrix,
)
from jaxmdp.evaluation.returns import discounted_return, returns, truncation_horizon
from jaxmdp.evaluation.rollout import Rollout, rollout
from jaxmdp.evaluation.sampled_occupancy import sample_occupancy
from jaxmdp.evaluation.sweep import sweep
from jaxmdp.evaluation.values import action_values, advantages, expected_return, values
from jaxmdp.interop import from_gymnasium, from_table, to_frame
from jaxmdp.model import MDP, MRP, Sparse
from jaxmdp.model.policy import policy_from_occupancy, softmax_policy
from jaxmdp.optimize import objectives
from jaxmdp.optimize.constraints import ConstrainedSolution, solve_constrained
from jaxmdp.optimize.policy import Optimization, optimize_policy
from jaxmdp.support.checks import ConvergenceError

__all__ = [
    "MDP",
    "MRP",
    "AverageReward",
    "AverageSolution",
    "ConstrainedSolution",
    "ConvergenceError",
    "DiscountPath",
    "Estimate",
    "Evaluation",
    "Optimization",
    "Rollout",
    "Solution",
    "Sparse",
    "action_values",
    "advantages",
    "average_reward",
    "backup",
    "discount_path",
    "discounted_return",
    "evaluate",
    "examples",
    "expected_return",
    "from_gymnasium",
    "from_table",
    "greedy_policy",
    "induced_mrp",
    "monte_carlo",
    "objectives",
    "occupancy",
    "optimal_backup",
    "optimize_policy",
    "plot",
    "policy_from_occupancy",
    "returns",
    "rollout",
    "sample_occupancy",
    "softmax_policy",
    "solve",
    "solve_average",
    "solve_constrained",
    "state_distribution",
    "state_occupancy",
    "successor_matrix",
    "sweep",
    "to_frame",
    "truncation_horizon",
    "values",
]
