"""Models, policies and γ as users give them, and the checks on them."""

from jaxmdp._src.model.constructors import MDP, MRP
from jaxmdp._src.model.gamma import read_gamma
from jaxmdp._src.model.process import Model
from jaxmdp._src.model.structure import Sparse

__all__ = ["MDP", "MRP", "Model", "Sparse", "read_gamma"]
