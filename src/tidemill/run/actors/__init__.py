"""A run's processes: where each goes, and the driver's handle on it."""
