"""What a residual proves about a solution, in norm and in each entry.

Let W be the solution for |b|, and L the chain's lifetime: 1 / (1 − γ), or at γ = 1 the most
steps expected from any state. The error is the discounted total of the residual. So a residual
within ε W / L in every state leaves state s an error of at most ε W(s) (1 + ln(max W / W(s))),
where the last factor bounds how many lifetimes away the rewards of s can lie.
"""

import jax.numpy as jnp
import numpy as np

from jaxmdp._src.linear.system import Equation
from jaxmdp._src.support.reductions import max_of
from jaxmdp._src.support.types import Flag, PerState, Scalar

TOLERANCE = {np.dtype(np.float32): 2e-7, np.dtype(np.float64): 1e-9}
"""The error allowed in norm, relative to the solution, before that is rounded."""
ENTRY_TOLERANCE = 8e-7
"""The error allowed in an entry, relative to its W. Rounding to float32 takes it up to 1e-6."""
ROUNDING = 1e-15
"""The float64 rounding of a residual, relative to its terms."""


def allowance(scale: PerState, size: Scalar) -> PerState:
    """The ε W of each state, for any `scale` up to about W, in a solution whose norm is `size`."""
    # The logarithmic factor is 17 down to 1e-7 of the norm, and 1,420 over all of float64.
    return jnp.where(scale > 1e-7 * size, 4e-8, 4e-10) * scale


def negligible(equation: Equation) -> Scalar | float:
    """An error that cannot show in the least normal number of the caller's float."""
    return float(np.finfo(equation.dtype).tiny) * equation.unit * 1e-7


def norm_goal(equation: Equation, size: Scalar) -> Scalar:
    """The norm of the residual at which an iteration may stop."""
    relative = TOLERANCE[equation.dtype] * equation.discount.complement / 2
    return jnp.maximum(jnp.maximum(relative, ROUNDING) * size, equation.slack)


def passes_in_norm(equation: Equation, residual: Scalar, size: Scalar) -> Flag:
    """Whether these norms of the residual and the solution prove it accurate in norm."""
    allowed = (TOLERANCE[equation.dtype] * equation.discount.complement - ROUNDING) * size
    return ((residual <= allowed) | (residual < equation.slack)) & jnp.isfinite(size)


def passes_in_entries(equation: Equation, residual: PerState, x: PerState, size: Scalar) -> Flag:
    """Whether `residual` proves each entry of x accurate, or the caller has not asked for that."""
    allowed = allowance(jnp.abs(x) + jnp.abs(equation.rhs), size) + negligible(equation)
    excess = max_of(jnp.abs(residual) - equation.discount.complement * allowed)
    return (excess <= 0) | (equation.slack > 0)


def norm_proves_entries(equation: Equation, residual: Scalar, size: Scalar, least: Scalar) -> Flag:
    """Whether the error in norm is small even beside the `least` W of any state."""
    allowed = ENTRY_TOLERANCE * least * equation.discount.complement - ROUNDING * size
    return (residual <= allowed) | (equation.slack > 0)
