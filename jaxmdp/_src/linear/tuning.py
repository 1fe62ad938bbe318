"""Every threshold at which a linear solve changes its method, each with its reason."""

NEAR_ONE = 5e-6
"""With 1 − γ under this, the rounding of a float64 residual exceeds the residual to be proved."""
