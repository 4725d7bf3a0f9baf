"""A config's whole loss for each token: its algorithm's, with the importance weights and the KL penalty."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tidemill.trainer.choice import choose_algorithm
from tidemill.trainer.config import TrainerConfig
from tidemill.trainer.losses import TokenBatch, cross_entropy, importance_weights, kl_estimates, weighted_cross_entropy
from tidemill.trainer.samples import Sample


class Objective:
    def __init__(self, config: TrainerConfig, *, is_weighted: bool = False) -> None:
        """With `is_weighted`, cross-entropy takes the advantages for weights."""
        self.config, self.algorithm = config, choose_algorithm(config)
        if is_weighted and self.algorithm.token_losses is cross_entropy:
            self.algorithm = replace(self.algorithm, token_losses=weighted_cross_entropy)
        # Every rank must add up the same metrics, also one that has had no sample to get them from.
        self.metric_names = ["loss", "entropy"]
        self.metric_names += [] if self.algorithm.is_supervised else ["clip_fraction", "logprob_gap"]
        self.metric_names += ["kl"] if config.kl_coefficient else []

    def token_losses(self, samples: Sequence[Sample], logprobs: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Each token's loss, and the per-token values that the metrics average."""
        config, gathered = self.config, partial(per_token, samples, device=logprobs.device)
        assert config.clip_low is not None and config.clip_high is not None
        numbers = {sample: number for number, sample in enumerate(samples)}
        old = gathered(lambda sample: math.nan if sample.old_logprobs is None else sample.old_logprobs)
        old = torch.where(old.isnan(), logprobs.detach(), old)
        sampling = gathered(lambda sample: sample.sampling_logprobs)
        batch = TokenBatch(
            logprobs=logprobs,
            old_logprobs=sampling if self.algorithm.distils else old,
            advantages=gathered(lambda sample: sample.advantage),
            sequences=gathered(numbers.__getitem__).long(),
            clip_low=config.clip_low,
            clip_high=config.clip_high,
        )
        losses, observed = self.algorithm.token_losses(batch), {}
        if not self.algorithm.is_supervised:
            # Whatever the loss, a token is clipped if it has an advantage and yet no gradient.
            (slopes,) = torch.autograd.grad(losses.sum(), logprobs, retain_graph=True)
            observed["clip_fraction"] = (slopes == 0) & (batch.advantages != 0)
            observed["logprob_gap"] = (old - sampling).abs()
            losses = losses * importance_weights(batch.old_logprobs, sampling, config.importance_cap)
        if config.kl_coefficient:
            observed["kl"] = kl_estimates(logprobs, gathered(lambda sample: sample.reference_logprobs))
            losses = losses + config.kl_coefficient * observed["kl"]
        return losses, observed


def per_token(samples: Sequence[Sample], value: Callable[[Sample], Any], device: torch.device) -> Tensor:
    """`value` gives a number for the whole sample, or one for each of its trained tokens."""
    values = np.concatenate([np.broadcast_to(value(sample), len(sample.positions)) for sample in samples])
    return torch.tensor(values, dtype=torch.float32, device=device)
