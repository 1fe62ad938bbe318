"""Sampled episodes, and the returns of reward sequences."""
