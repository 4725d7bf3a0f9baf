"""Tokens from a model. No Ray, no threads and no text beyond stop strings."""
