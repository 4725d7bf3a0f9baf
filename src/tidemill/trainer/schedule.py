"""The learning rate of a step. It depends on the step's number alone, so a resume has nothing to restore."""

import math

from tidemill.trainer.config import TrainerConfig


def learning_rate(config: TrainerConfig, step: int, total_steps: int) -> float:
    """Steps count from 1, and none has a rate of 0, which would waste its rollouts."""
    if step <= config.warmup_steps:
        return config.learning_rate * step / config.warmup_steps
    progress = (step - 1 - config.warmup_steps) / (total_steps - config.warmup_steps)
    factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return config.learning_rate * factors[config.schedule]
