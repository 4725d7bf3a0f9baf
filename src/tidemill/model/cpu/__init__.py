"""Faster layers on a CPU. Each gives the result of the layer that it replaces, up to rounding."""
