"""Solves (I − γP)x = b and its transpose, and owns the derivative and batching rules."""

from jaxmdp.linalg.direct import Factors
from jaxmdp.linalg.discount import Discount
from jaxmdp.linalg.solve import factor, solve, solve_and_keep
from jaxmdp.linalg.system import System

__all__ = ["Discount", "Factors", "System", "factor", "solve", "solve_and_keep"]
