"""Optimal policies, hard and soft, over a finite or an infinite horizon."""
