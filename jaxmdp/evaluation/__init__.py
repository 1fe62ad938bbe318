"""What a given policy earns and where it goes: returns, values, occupancy, samples and sweeps."""
