"""Optimal policies: hard and soft, over any horizon, along γ, and in the limit γ → 1."""
