"""Dead ends: states worth −inf, and the states and actions that risk reaching one."""

from jax import lax

from jaxmdp._src.kernels import Chain, Kernel
from jaxmdp._src.kernels.graph import can_enter, fixed_point
from jaxmdp._src.support.types import ActionMask, StateMask


def can_reach(chain: Chain, targets: StateMask) -> StateMask:
    """The states from which the chain may visit `targets`, these included."""
    chain = lax.stop_gradient(chain)
    return fixed_point(lambda able: able | (chain.expect(able.astype(float)) > 0), targets)


def avoiding_dead_ends(
    kernel: Kernel, legal: ActionMask, dead_ends: StateMask
) -> tuple[StateMask, ActionMask]:
    """The doomed states, where every policy risks a dead end, and the actions that risk none."""
    kernel = lax.stop_gradient(kernel)

    def drop_risky(safe: ActionMask) -> ActionMask:
        return safe & ~can_enter(kernel, ~safe.any(axis=1))

    safe = fixed_point(drop_risky, legal & ~dead_ends[:, None])
    return ~safe.any(axis=1), safe
