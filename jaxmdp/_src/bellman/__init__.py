"""The Bellman equation: the problem, its operator, error bounds, stopping rules, and γ = 1."""
