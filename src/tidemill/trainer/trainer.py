"""One training step: from samples and their advantages to new weights.

The gradient doesn't depend on how the step is cut into micro-batches. A sample whose advantage is 0 counts towards
the mean, and costs no forward pass.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from tidemill.model.language_model import LanguageModel
from tidemill.trainer.algorithms import ALGORITHMS, TokenBatch
from tidemill.trainer.config import TrainerConfig
from tidemill.trainer.logprobs import sequence_logprobs, token_logprobs
from tidemill.trainer.optimizer import Optimizer
from tidemill.trainer.packing import Scored, pack


@dataclass(frozen=True, eq=False)
class Sample(Scored):
    """A sequence whose tokens at `positions` are trained."""

    sampling_logprobs: NDArray[np.float32]
    """One for each position."""
    advantage: float
    run: Hashable
    """The same for the turns of one episode, which together weigh as one run."""


class Trainer:
    def __init__(self, model: LanguageModel, config: TrainerConfig) -> None:
        self._model = model
        self._config = config
        self._algorithm = ALGORITHMS[config.algorithm]
        self.optimizer = Optimizer(model, config)
        on_cuda = model.device.type == "cuda"
        # The plain path shares nothing, so there a micro-batch is one sequence.
        self._budget = 1 if model.plain_reason else config.micro_batch_tokens or (16_384 if on_cuda else 1024)
        if on_cuda if config.activation_checkpointing is None else config.activation_checkpointing:
            _checkpoint_layers(model.module)

    def step(self, samples: Sequence[Sample], learning_rate: float) -> dict[str, float]:
        """Update the weights, and return the step's metrics. With nothing to learn, the weights stay as they are."""
        metrics = {"learning_rate": learning_rate, "nonfinite_gradient": 0, **self.backward(samples)}
        if metrics["tokens"]:
            metrics["grad_norm"] = self.optimizer.step(learning_rate)
            metrics["nonfinite_gradient"] = int(not math.isfinite(metrics["grad_norm"]))
        return metrics

    def backward(self, samples: Sequence[Sample]) -> dict[str, float]:
        """Add the gradient of the samples' loss to `optimizer.weights`."""
        tokens_by_run: Counter[Hashable] = Counter()
        for sample in samples:
            tokens_by_run[sample.run] += len(sample.positions)
        weights = dict(zip(tokens_by_run, self._algorithm.token_weights(list(tokens_by_run.values())), strict=True))
        active = [sample for sample in samples if sample.advantage != 0]

        computed = micro_batches = 0
        sums = torch.zeros(4, device=self._model.device)
        for batch in pack(active, self._budget):
            members = [active[index] for index in batch.members]
            logprobs, entropies = token_logprobs(self._model, batch)
            tokens = TokenBatch(
                logprobs,
                self._per_token(members, lambda sample: sample.sampling_logprobs),
                self._per_token(members, lambda sample: sample.advantage),
            )
            losses = self._algorithm.token_losses(tokens, self._config)
            loss = (losses * self._per_token(members, lambda sample: weights[sample.run])).sum()
            loss.backward()
            with torch.no_grad():
                ratios, gaps = tokens.ratios, (logprobs - tokens.sampling_logprobs).abs()
                clipped = torch.where(
                    tokens.advantages > 0, ratios > 1 + self._config.clip_high, ratios < 1 - self._config.clip_low
                )
                sums += torch.stack([loss, gaps.sum(), entropies.sum(), clipped.sum()])
            computed, micro_batches = computed + len(batch.tokens), micro_batches + 1

        count = sum(len(sample.positions) for sample in active)
        metrics: dict[str, float] = {"tokens": count, "computed_tokens": computed, "micro_batches": micro_batches}
        if count:
            total, gap, entropy, clips = sums.tolist()
            metrics.update(loss=total, logprob_gap=gap / count, entropy=entropy / count, clip_fraction=clips / count)
        return metrics

    def logprob_gap(self, sample: Sample) -> float:
        """The mean absolute difference between the sampler's log-probabilities and ours."""
        return float(np.abs(sequence_logprobs(self._model, sample).numpy() - sample.sampling_logprobs).mean())

    def _per_token(self, samples: list[Sample], value: Callable[[Sample], Any]) -> Tensor:
        values = np.concatenate([np.broadcast_to(value(sample), len(sample.positions)) for sample in samples])
        return torch.tensor(values, dtype=torch.float32, device=self._model.device)


def _checkpoint_layers(module: torch.nn.Module) -> None:
    # transformers' own switch works only in training mode, which would bring dropout with it.
    def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return original(*args, **kwargs)
        return checkpoint(partial(original, **kwargs), *args, use_reentrant=False)

    for layer in module.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            layer.forward = partial(forward, layer.forward)
