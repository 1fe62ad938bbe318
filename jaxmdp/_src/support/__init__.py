"""What every layer needs from JAX: pytrees, checks, batching, float64 routines and progress."""
