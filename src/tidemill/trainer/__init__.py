"""Advantages, losses, packing and the optimiser. No Ray."""
