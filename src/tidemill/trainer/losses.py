"""Losses, token by token. Each is pure, and sees whole sequences, so how a step is cut up can't change it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tidemill.core.numbers import FLOAT32_MAX

if TYPE_CHECKING:  # the driver imports this module for the advantages beside it, and does without torch
    from torch import Tensor

# On a difference of log-probabilities, so that one wild token can't overflow.
_BOUND = 20.0
_DUAL_CLIP = 3.0


@dataclass(frozen=True, kw_only=True)
class TokenBatch:
    """The trained tokens of whole sequences, end to end. Every tensor is [tokens]. A user's loss gets one."""

    logprobs: Tensor
    """Under the weights being trained, with a gradient."""
    old_logprobs: Tensor
    """Under the weights that the step began with. In distillation, the sampler's."""
    advantages: Tensor
    sequences: Tensor
    """Each token's sequence, counted from 0. A sequence is the turns of a rollout that extend one another."""
    clip_low: float
    clip_high: float

    @property
    def log_ratios(self) -> Tensor:
        return self.logprobs - self.old_logprobs

    @property
    def lengths(self) -> Tensor:
        """The length of each token's sequence."""
        return self.sequence_sums(self.advantages.new_ones(self.advantages.shape))

    def sequence_sums(self, values: Tensor) -> Tensor:
        """For each token, the sum of `values` over its sequence."""
        return values.new_zeros(values.shape).index_add(0, self.sequences, values)[self.sequences]


def token_clipped(batch: TokenBatch) -> Tensor:
    return _clipped(batch.log_ratios, batch)


def geometric_mean_clipped(batch: TokenBatch) -> Tensor:
    """A sequence has one ratio, the geometric mean of its tokens'."""
    return _clipped(batch.sequence_sums(batch.log_ratios) / batch.lengths, batch)


def sequence_clipped(batch: TokenBatch) -> Tensor:
    """A sequence is one action, with one loss that is divided among its tokens."""
    return _clipped(batch.sequence_sums(batch.log_ratios), batch) / batch.lengths


def dual_clipped(batch: TokenBatch) -> Tensor:
    """Also bounded where a token with a negative advantage has become far likelier (Ye et al., 2020)."""
    losses = token_clipped(batch)
    return losses.minimum(-_DUAL_CLIP * batch.advantages).where(batch.advantages < 0, losses)


def cross_entropy(batch: TokenBatch) -> Tensor:
    return -batch.logprobs


def weighted_cross_entropy(batch: TokenBatch) -> Tensor:
    """The advantages are the weights."""
    return -batch.advantages * batch.logprobs


def kl_estimates(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Schulman's k3, as in GRPO's paper: never negative, and on average the KL from the policy to the reference."""
    difference = (reference_logprobs - logprobs).clamp(-_BOUND, _BOUND)
    return difference.expm1() - difference


def importance_weights(old_logprobs: Tensor, sampling_logprobs: Tensor, cap: float) -> Tensor:
    """Truncated importance sampling, which corrects for a sampler that is stale, or rounds differently."""
    return (old_logprobs - sampling_logprobs).exp().clamp(max=min(cap, FLOAT32_MAX))


def _clipped(log_ratios: Tensor, batch: TokenBatch) -> Tensor:
    ratios = log_ratios.clamp(-_BOUND, _BOUND).exp()
    within = ratios.clamp(1 - batch.clip_low, min(1 + batch.clip_high, FLOAT32_MAX))
    return -(ratios * batch.advantages).minimum(within * batch.advantages)
