"""Functions of the occupancy for `optimize_policy` to maximise.

Each is `objective(mdp, gamma, occupancy)`, given the normalised (S, A) occupancy. They leave out
terminal states and masked actions, and their first two derivatives are finite at zero occupancy.
"""

from jaxmdp._src.optimize.occupancy_objectives import (
    Objective,
    entropy_regularized,
    expected_return,
    imitation,
    policy_entropy,
    state_entropy,
)

__all__ = [
    "Objective",
    "entropy_regularized",
    "expected_return",
    "imitation",
    "policy_entropy",
    "state_entropy",
]
