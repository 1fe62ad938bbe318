"""Models from Gymnasium and from tables, and results as pandas frames."""

from jaxmdp.interop.environment import from_gymnasium
from jaxmdp.interop.frames import to_frame
from jaxmdp.interop.table import from_table

__all__ = ["from_gymnasium", "from_table", "to_frame"]
