"""Constrained MDPs."""
