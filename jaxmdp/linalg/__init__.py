"""Solves (I − γP)x = b and its transpose, and owns the derivative and batching rules."""

from jaxmdp.linalg.discount import Discount
from jaxmdp.linalg.solve import factor, solve, solve_and_keep
from jaxmdp.linalg.system import System

__all__ = ["Discount", "System", "factor", "solve", "solve_and_keep"]
