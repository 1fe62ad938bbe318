"""Solves (I − γP)x = b and its transpose, and owns the derivative and batching rules."""

from jaxmdp._src.linear.discount import Discount
from jaxmdp._src.linear.primitive import factor, solve, solve_and_keep
from jaxmdp._src.linear.system import System

__all__ = ["Discount", "System", "factor", "solve", "solve_and_keep"]
