"""Where a policy iteration stands. Its steps come in three phases, and most end in the first.

LOOSE   evaluates only in norm, and only as far as is useful while the policy is changing. This
        is enough unless some values are far smaller than others, or γ is 1.
EXACT   evaluates the policy afresh, with every state accurate on its own scale.
REFINE  ranks actions whose values agree to more digits than an evaluation has. It takes the
        advantages as rewards, which keeps the optimal policies and leaves far smaller values.
"""

from typing import NamedTuple

import numpy as np

from jaxmdp._src.linear.accuracy import TOLERANCE
from jaxmdp._src.linear.solvers.sparse_lu import HostFactors
from jaxmdp._src.support.types import Count, Flag, PerAction, PerState, Policy, Scalar

LOOSE, EXACT, REFINE, DONE, FAILED = map(np.int32, range(5))

AIM = TOLERANCE[np.dtype(np.float64)] / 2
"""The relative error to aim for, in float32 too: a coarser search could not rank close actions."""


class Pacing(NamedTuple):
    """What the loose phase remembers."""

    centre: Scalar
    offsets: PerState
    """The values less the `centre`. These keep the digits of their differences as γ nears 1."""
    shortfall: PerState
    """The advantage of the policy's own choice, which the next evaluation solves for."""
    residual: Scalar
    least_residual: Scalar
    goal: Scalar
    forcing: Scalar
    """The share of its residual that an evaluation may leave."""
    turnover: Scalar
    """The share of the policy that the last step changed."""


class Refining(NamedTuple):
    """What the other two phases remember."""

    rounds: Count
    """How many refinements there have been since an action changed."""
    has_switched: Flag
    """Whether one has changed an action since the last exact evaluation."""
    has_closed_loop: Flag
    """Whether, at γ = 1, an improvement had to be undone."""
    is_clear: Flag
    """Whether, at γ = 1, every other action is clearly worse than the policy's."""


class Search(NamedTuple):
    values: PerState
    advantages: PerAction
    """Loose steps leave them stale. The others update them along with `values`, so that they keep
    digits which those cannot hold."""
    policy: Policy
    evaluated: Policy
    """The last policy that was evaluated. At γ = 1 it is sure to end."""
    gross: PerState
    """The value of |r| under that policy, once an exact step has found it."""
    noise: Scalar
    """The rounding of the advantages after a loose step. 0 after any other step."""
    phase: Count
    steps: Count
    pacing: Pacing = None  # type: ignore[assignment]
    refining: Refining = None  # type: ignore[assignment]
    factors: HostFactors | None = None
    """For a model that suits a sparse LU, they are set once an evaluation has needed one."""
