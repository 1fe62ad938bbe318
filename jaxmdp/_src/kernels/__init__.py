"""How transition probabilities are stored, behind the one interface `Kernel`."""

from jaxmdp._src.kernels.dense import Dense
from jaxmdp._src.kernels.factored import Factored
from jaxmdp._src.kernels.function import Function, Step
from jaxmdp._src.kernels.kernel import Chain, Kernel
from jaxmdp._src.kernels.product import Product
from jaxmdp._src.kernels.split import Split
from jaxmdp._src.kernels.storage import Storage
from jaxmdp._src.kernels.table import Overflow, Table

__all__ = [
    "Chain",
    "Dense",
    "Factored",
    "Function",
    "Kernel",
    "Overflow",
    "Product",
    "Split",
    "Step",
    "Storage",
    "Table",
]
