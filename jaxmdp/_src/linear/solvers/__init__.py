"""One algorithm in each file, all with the signature `Solver`."""
