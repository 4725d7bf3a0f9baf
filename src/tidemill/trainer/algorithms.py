"""Algorithms: each is a few pure functions, and the trainer knows none of them by name."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tidemill.trainer.config import TrainerConfig


@dataclass(frozen=True)
class TokenBatch:
    """The trained tokens of whole sequences, end to end. Every tensor is [tokens]."""

    logprobs: Tensor
    """Under the weights being trained, with a gradient."""
    sampling_logprobs: Tensor
    advantages: Tensor

    @property
    def ratios(self) -> Tensor:
        # Bounded so that one wild token can't overflow.
        return (self.logprobs - self.sampling_logprobs).clamp(-20, 20).exp()


@dataclass(frozen=True)
class Algorithm:
    advantages: Callable[[Sequence[float]], list[float]]
    """From the rewards of one group's runs to their advantages."""
    token_losses: Callable[[TokenBatch, TrainerConfig], Tensor]
    token_weights: Callable[[Sequence[int]], list[float]]
    """From the trained tokens of every run in a step to the weight of one token of each.

    The loss is the weighted sum of the token losses. The weights are fixed before the step is cut into
    micro-batches, so the cut can't change the gradient.
    """

    def group_advantages(self, rewards: Sequence[float | None]) -> list[float | None]:
        """A run without a reward has no advantage, and no part in the others'."""
        known = [reward for reward in rewards if reward is not None]
        advantages = iter(self.advantages(known) if has_spread(known) else [0.0] * len(known))
        return [None if reward is None else next(advantages) for reward in rewards]


def has_spread(rewards: Sequence[float]) -> bool:
    # Equal rewards can leave a spread of 1e-17, which dividing would turn into a gradient.
    return bool(rewards) and not math.isclose(min(rewards), max(rewards), rel_tol=1e-9, abs_tol=1e-12)


def standardised(rewards: Sequence[float]) -> list[float]:
    mean, deviation = statistics.fmean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (deviation + 1e-4) for reward in rewards]


def clipped_surrogate(batch: TokenBatch, config: TrainerConfig) -> Tensor:
    ratios = batch.ratios
    clipped = ratios.clamp(1 - config.clip_low, 1 + config.clip_high)
    return -torch.minimum(ratios * batch.advantages, clipped * batch.advantages)


def mean_of_run_means(token_counts: Sequence[int]) -> list[float]:
    return [1 / (count * len(token_counts)) for count in token_counts]


ALGORITHMS = {
    # Shao et al., "DeepSeekMath" (2024), with no KL term.
    "grpo": Algorithm(standardised, clipped_surrogate, mean_of_run_means),
}
