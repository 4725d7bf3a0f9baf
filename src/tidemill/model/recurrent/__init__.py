"""Linear attention, state-space and short convolution layers over a packed batch."""
