"""Policy gradient on objectives of the occupancy."""
