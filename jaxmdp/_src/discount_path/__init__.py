"""Every γ at which the optimal policy changes."""
