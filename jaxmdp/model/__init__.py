"""Models, policies and γ as users give them, and the checks on them."""

from jaxmdp.model.gamma import read_gamma
from jaxmdp.model.process import MDP, MRP, Model
from jaxmdp.model.storage import Sparse

__all__ = ["MDP", "MRP", "Model", "Sparse", "read_gamma"]
