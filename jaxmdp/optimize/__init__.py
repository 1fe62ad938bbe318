"""Objectives of the occupancy, policy gradient, and constraints."""
