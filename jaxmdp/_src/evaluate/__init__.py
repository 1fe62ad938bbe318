"""What a given policy earns and where it goes: values, occupancy, backups and sweeps."""
