"""Models, policies and γ as users give them, and the checks on them."""

from jaxmdp._src.model.gamma import read_gamma
from jaxmdp._src.model.process import MDP, MRP, Model
from jaxmdp._src.model.transitions import Sparse

__all__ = ["MDP", "MRP", "Model", "Sparse", "read_gamma"]
