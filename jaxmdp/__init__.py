"""A differentiable solver for finite Markov reward and decision processes, on JAX."""

from jaxmdp import examples, objectives, plot
from jaxmdp import pickles as pickles
from jaxmdp._src.average.long_run import AverageReward, average_reward, stationary_distribution
from jaxmdp._src.average.optimal_gain import AverageSolution, solve_average
from jaxmdp._src.constrained.budgets import ConstrainedSolution, solve_constrained
from jaxmdp._src.control.solution import Solution
from jaxmdp._src.control.solve import solve
from jaxmdp._src.discount_path.path import DiscountPath, discount_path
from jaxmdp._src.evaluate.backups import backup, greedy_policy, optimal_backup
from jaxmdp._src.evaluate.evaluation import Evaluation, evaluate
from jaxmdp._src.evaluate.induced import induced_mrp
from jaxmdp._src.evaluate.occupancy import (
    occupancy,
    state_distribution,
    state_occupancy,
    successor_matrix,
)
from jaxmdp._src.evaluate.sweep import sweep
from jaxmdp._src.evaluate.values import action_values, advantages, expected_return, values
from jaxmdp._src.frames import to_frame
from jaxmdp._src.importers.environment import from_gymnasium
from jaxmdp._src.importers.transition_table import from_table
from jaxmdp._src.linear.inspection import solver_plans
from jaxmdp._src.model import MDP, MRP, Sparse
from jaxmdp._src.model.occupancy_policy import policy_from_occupancy
from jaxmdp._src.model.policy import Softmax, softmax_policy
from jaxmdp._src.model.products import expect, push
from jaxmdp._src.model.stacking import stack
from jaxmdp._src.model.structure import Kronecker, PostDecision
from jaxmdp._src.optimize.policy_gradient import Optimization, optimize_policy
from jaxmdp._src.sampling.monte_carlo import Estimate, monte_carlo
from jaxmdp._src.sampling.returns import discounted_return, returns, truncation_horizon
from jaxmdp._src.sampling.rollout import Rollout, rollout
from jaxmdp._src.sampling.sampled_occupancy import sample_occupancy
from jaxmdp._src.sampling.single_step import Outcome, step
from jaxmdp._src.sampling.trajectories import Trajectories, trajectories
from jaxmdp._src.support.checks import ConvergenceError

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
    "Kronecker",
    "Optimization",
    "Outcome",
    "PostDecision",
    "Rollout",
    "Softmax",
    "Solution",
    "Sparse",
    "Trajectories",
    "action_values",
    "advantages",
    "average_reward",
    "backup",
    "discount_path",
    "discounted_return",
    "evaluate",
    "examples",
    "expect",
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
    "push",
    "returns",
    "rollout",
    "sample_occupancy",
    "softmax_policy",
    "solve",
    "solve_average",
    "solve_constrained",
    "solver_plans",
    "stack",
    "state_distribution",
    "state_occupancy",
    "stationary_distribution",
    "step",
    "successor_matrix",
    "sweep",
    "to_frame",
    "trajectories",
    "truncation_horizon",
    "values",
]
