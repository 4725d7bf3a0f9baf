"""Algorithms: each is a few pure functions, and the trainer knows none of them by name."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tidemill.core.numbers import bounded, mean
from tidemill.trainer import losses
from tidemill.trainer.losses import TokenBatch

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Algorithm:
    advantages: Callable[[Sequence[float]], list[float]] | None
    """From the rewards of one group's rollouts to their advantages. None for supervised training."""
    token_losses: Callable[[TokenBatch], Tensor]
    token_weights: Callable[[Sequence[int], int], list[float]]
    """From the trained tokens of each rollout in an update, and `max_new_tokens`, to the weight of its tokens.

    The loss is the weighted sum of the token losses. The weights are fixed before the update is cut into
    micro-batches, so the cut can't change the gradient.
    """
    distils: bool = False
    """A teacher gives each token an advantage, and ratios are taken against the sampler."""

    @property
    def is_supervised(self) -> bool:
        return self.advantages is None

    def group_advantages(self, rewards: Sequence[float | None]) -> list[float | None]:
        """A rollout without a reward has no advantage, and no part in the others'."""
        if self.advantages is None:
            return [1.0] * len(rewards)
        known = [reward for reward in rewards if reward is not None]
        advantages = iter(self.advantages(known) if known else [])
        return [None if reward is None else next(advantages) for reward in rewards]


def has_spread(rewards: Sequence[float]) -> bool:
    # Equal rewards can leave a spread of 1e-17, which dividing would turn into a gradient.
    return bool(rewards) and not math.isclose(min(rewards), max(rewards), rel_tol=1e-9, abs_tol=1e-12)


def centred(rewards: Sequence[float]) -> list[float]:
    centre = mean(rewards)
    return [bounded(reward - centre) for reward in rewards] if has_spread(rewards) else [0.0] * len(rewards)


def standardised(rewards: Sequence[float]) -> list[float]:
    if max(map(abs, rewards)) > 1e300:  # their deviation might overflow
        return standardised([reward / 2**32 for reward in rewards])
    deviation = statistics.stdev(rewards) if len(rewards) > 1 else 0.0
    return [each / (deviation + 1e-4) for each in centred(rewards)]


def leave_one_out(rewards: Sequence[float]) -> list[float]:
    """Each reward minus the mean of the others."""
    return [bounded(each * len(rewards) / max(1, len(rewards) - 1)) for each in centred(rewards)]


def overlong_penalty(tokens: int, limit: int, share: float) -> float:
    """0 until the last `share` of the limit, and from there it rises linearly to 1."""
    return min(1.0, max(0.0, 1 - (limit - tokens) / (share * limit))) if share else 0.0


def mean_of_rollout_means(counts: Sequence[int], limit: int) -> list[float]:
    return [1 / (count * len(counts)) for count in counts]


def mean_of_rollout_sums(counts: Sequence[int], limit: int) -> list[float]:
    return [1 / len(counts) for _ in counts]


def mean_over_tokens(counts: Sequence[int], limit: int) -> list[float]:
    return [1 / max(1, sum(counts))] * len(counts)


def mean_over_the_limit(counts: Sequence[int], limit: int) -> list[float]:
    return [1 / (limit * len(counts)) for _ in counts]


ALGORITHMS = {
    # Shao et al., "DeepSeekMath" (2024).
    "grpo": Algorithm(standardised, losses.token_clipped, mean_of_rollout_means),
    # Liu et al., "Understanding R1-Zero-Like Training" (2025).
    "dr_grpo": Algorithm(centred, losses.token_clipped, mean_over_the_limit),
    # Ahmadian et al., "Back to Basics" (2024). In a step's first update, the ratio is 1 and this is REINFORCE.
    "rloo": Algorithm(leave_one_out, losses.sequence_clipped, mean_of_rollout_sums),
    # Yu et al., "DAPO" (2025). Its upper clip, resampling and overlong penalty are defaults of the config.
    "dapo": Algorithm(standardised, losses.token_clipped, mean_over_tokens),
    # Zheng et al., "Group Sequence Policy Optimization" (2025).
    "gspo": Algorithm(standardised, losses.geometric_mean_clipped, mean_of_rollout_means),
    # Lu et al., "On-Policy Distillation" (2025).
    "distill": Algorithm(standardised, losses.dual_clipped, mean_over_tokens, distils=True),
    "sft": Algorithm(None, losses.cross_entropy, mean_over_tokens),
}
