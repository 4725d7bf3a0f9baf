"""Measuring a run or a model on held-out tasks, outside training."""
