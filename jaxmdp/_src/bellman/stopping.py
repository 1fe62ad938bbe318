"""What `tol` and `max_steps` mean, for every iteration that takes them."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxmdp._src.linear import Discount
from jaxmdp._src.support.arrays import (
    as_array,
    as_floats,
    default_float,
    is_integer,
    is_traced,
)
from jaxmdp._src.support.checks import ConvergenceError, check_count, check_shape, require
from jaxmdp._src.support.types import (
    Count,
    Flag,
    Input,
    Scalar,
    pytree,
    static,
)

MOST_BACKUPS = 10**7
"""Plain backups give up after this many, unless the caller's `max_steps` allows more."""

_DEFAULT_AIM = {np.dtype(np.float32): 1e-6, np.dtype(np.float64): 1e-9}


def read_positive(value: Input, name: str) -> Any:
    number = as_floats(value, name)
    check_shape(number, name, ())
    require(
        (number > 0) & (number < np.inf),
        lambda: f"{name} must be positive and finite, not {number}.",
        number,
    )
    return number


@pytree
class Stopping:
    tol: Scalar | None
    max_steps: Count | None
    dtype: np.dtype = static()
    """The float of the caller's inputs and results."""
    method: str = static(default="auto")
    is_final: bool = static(default=True)
    """False for an attempt that has only loose steps, and is followed by a final one at need."""

    @classmethod
    def read(cls, tol: Input, max_steps: Input, method: str = "auto") -> "Stopping":
        if is_traced(max_steps):
            if not is_integer(as_array(max_steps, "max_steps")) or max_steps.shape:
                raise TypeError("max_steps must be an integer.")
        elif max_steps is not None:
            max_steps = min(check_count(max_steps, "max_steps"), 2**31 - 1)
        return cls(
            None if tol is None else read_positive(tol, "tol"), max_steps, default_float(), method
        )

    @property
    def epsilon(self) -> float:
        return float(np.finfo(self.dtype).eps)

    @property
    def is_valid(self) -> Flag:
        tol_ok = True if self.tol is None else self.tol > 0
        return jnp.asarray(tol_ok & (True if self.max_steps is None else self.max_steps >= 0))

    def target(self, size: Scalar) -> Scalar:
        """The error to aim for, when the largest value is `size`."""
        return _DEFAULT_AIM[self.dtype] * size if self.tol is None else self.tol

    def limit(self, default: int) -> Count:
        return jnp.asarray(default if self.max_steps is None else self.max_steps, jnp.int32)

    def may_need_tight_bound(self, discount: Discount) -> bool:
        """Whether residual / (1 − γ) may miss the target. A better bound costs more solves."""
        return self.dtype == np.float32 or discount.near_one or self.tol is not None

    def verdict(self, bound: Scalar, settled: Flag, steps: Count) -> tuple[Flag, Flag]:
        """Whether the iteration converged, and whether its result may be returned at all."""
        converged = settled if self.tol is None else bound <= self.tol
        if self.max_steps is None:
            return converged, converged
        return converged, converged | (~settled & (steps >= self.max_steps))

    def failure(self, best_bound: Scalar, steps: Count, limit: int) -> ConvergenceError | None:
        """The error for a concrete result that failed, if it was these settings that it failed."""
        if not np.isfinite(float(best_bound)):
            return None
        if self.max_steps is None and steps >= limit:
            return ConvergenceError(
                f"After {limit:,} steps the error may still be {best_bound:.3g}. "
                'Use method="auto", or pass a larger max_steps.'
            )
        if self.tol is None:
            return None
        advice = ", or enable float64 with jax_enable_x64" * (self.dtype == np.float32)
        return ConvergenceError(
            f"tol={self.tol:g} is finer than {self.dtype} rounding allows here: the error can only "
            f"be bounded by {best_bound:.3g}. Raise tol{advice}."
        )
