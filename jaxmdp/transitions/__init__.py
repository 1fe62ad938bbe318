"""How transition probabilities are stored, behind the one interface `Kernel`."""

from jaxmdp.transitions.dense import Dense
from jaxmdp.transitions.function import Function, Step
from jaxmdp.transitions.kernel import Chain, Kernel, Storage
from jaxmdp.transitions.split import Split
from jaxmdp.transitions.table import Overflow, Table

__all__ = ["Chain", "Dense", "Function", "Kernel", "Overflow", "Split", "Step", "Storage", "Table"]
