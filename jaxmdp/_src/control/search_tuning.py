"""The thresholds of policy iteration, each with its reason. None affects a certified answer."""

from jaxmdp._src.kernels import Kernel
from jaxmdp._src.linear import tuning
from jaxmdp._src.linear.factors import factoring_chunk
from jaxmdp._src.support.types import Count

FORCING = 0.1
"""While much of the policy is changing, an evaluation cuts its residual only by this factor."""
SETTLING = 3.0
"""Later it leaves this many times the share of states whose action changed, which is about the
residual that the next improvement brings anyway."""
TIGHTENING = 0.95
MOST_REFINEMENTS = 8
"""Each gains some ten digits, so a search that needs more has met its rounding."""
STAGE_WORK = 2**30
"""An eager search first returns to Python after about this many transitions' worth of backups."""
BACKUPS_PER_STEP = 8
"""About what one loose step costs."""
_BACKUP_PASSES = 4
"""Besides a product for each action, a backup costs this many in passes over the values."""
SPARSE_LOOKAHEAD = 64
"""An exact sparse solve costs at least this many backups."""
LARGEST_COMPONENT = 0.9
"""A model is solved by components if none has a larger share of its states."""
MOST_ORDERED_STEPS = 200
"""Policy iteration on a component takes far fewer, unless rounding makes it cycle."""


def backups_after(products: Count, kernel: Kernel) -> Count:
    """Backups cost about twice these products with one policy's chain, and save as much."""
    return 2 * products // (kernel.shape[1] + _BACKUP_PASSES)


def lookahead(kernel: Kernel) -> int:
    """How many backups cost as much as one exact evaluation."""
    num_states, num_actions = kernel.shape
    if num_states < tuning.ITERATE_WARM_FROM:
        return 1
    dense = max(1, int(tuning.DENSE_LU_PRODUCTS * num_states / num_actions))
    return dense if kernel.is_dense else SPARSE_LOOKAHEAD


def searches_together(kernel: Kernel) -> int:
    """How many of a batch a CPU takes at once: what fits its cache, or fills its cores with LUs."""
    num_states = kernel.shape[0]
    fewest = min(8, factoring_chunk(num_states)) if num_states < tuning.ITERATE_FROM else 1
    if num_states <= tuning.TINY_IN_A_BATCH:
        fewest = 2 * tuning.LONG_BATCH
    return max(tuning.CACHE_ENTRIES // (4 * kernel.size), fewest)
