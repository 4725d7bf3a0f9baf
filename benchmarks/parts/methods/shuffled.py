"""The control of `methods.py`, from which nothing can be learned."""

import random

from tidemill.trainer.algorithms import standardised

_SHUFFLER = random.Random(0)


def shuffled(rewards: list[float]) -> list[float]:
    """GRPO's advantages, after the rewards have been shuffled among the group's rollouts."""
    return standardised(_SHUFFLER.sample(rewards, len(rewards)))
