"""The limit γ → 1: gain, bias and the long-run distribution."""
