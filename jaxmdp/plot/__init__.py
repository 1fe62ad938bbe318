"""Pictures of results. Each function draws on `ax`, or on a new figure, and returns the axes.

matplotlib is imported by the first call, so the rest of the package works without it.
"""

from jaxmdp.plot.curves import along_gamma, optimization
from jaxmdp.plot.errors import convergence, estimates
from jaxmdp.plot.maps import occupancy, values

__all__ = ["along_gamma", "convergence", "estimates", "occupancy", "optimization", "values"]
