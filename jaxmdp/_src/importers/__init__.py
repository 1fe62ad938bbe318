"""Models from Gymnasium environments and from tables of transitions."""
