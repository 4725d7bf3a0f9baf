"""One training step on one rank: from samples and their planned updates to new weights.

With several ranks, each has only its own samples. All call the same methods in the same order, with as many updates.
"""

import math
import statistics
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from tidemill.model.language_model import LanguageModel
from tidemill.model.loading.saving import checkpoint_weights
from tidemill.trainer.choice import choose_algorithm
from tidemill.trainer.config import TrainerConfig
from tidemill.trainer.losses import TokenBatch, cross_entropy, importance_weights, kl_estimates
from tidemill.trainer.optimizer import Optimizer, trained_parameters
from tidemill.trainer.packing import TokenSequence
from tidemill.trainer.ranks.offload import Offloaded
from tidemill.trainer.ranks.rank import Rank
from tidemill.trainer.reference import Reference
from tidemill.trainer.samples import PerToken, Sample
from tidemill.trainer.updates import Update

_COUNTS = ("tokens", "computed_tokens", "micro_batches")


class Trainer:
    def __init__(self, model: LanguageModel, config: TrainerConfig, rank: Rank | None = None) -> None:
        self._model = model
        self.rank = rank or Rank(model)
        self._config = config
        self.algorithm = choose_algorithm(config)
        self.optimizer = Optimizer(model, config, self.rank)
        self._reference = Reference(model, self.rank, offloads=config.offload) if config.kl_coefficient else None
        self._offloaded: Offloaded | None = None
        # Every rank must add up the same metrics, also one that has had no sample to get them from.
        self._metric_names = [
            "loss",
            "entropy",
            *([] if self.algorithm.is_supervised else ["clip_fraction", "logprob_gap"]),
        ]
        self._metric_names += ["kl"] if self._reference else []
        # The plain path shares nothing, so there a micro-batch is one sequence.
        self._budget = 1 if model.plain_reason else config.micro_batch_tokens_on(model.device.type)
        model.uses_flex = config.flex_attention and model.device.type == "cuda"
        if config.checkpoints_on(model.device.type):
            _checkpoint_layers(model.module)

    def step(self, samples: Sequence[Sample], updates: Sequence[Update], learning_rate: float) -> dict[str, float]:
        """Make the updates that `plan_updates` gave, and return the step's metrics."""
        samples, computed = list(samples), 0
        if self._reference:
            with self._reference.in_place():
                computed += self._add_logprobs(samples, updates, "reference_logprobs")
        if self.algorithm.token_losses is not cross_entropy:
            # The first update needs no such pass, since its own is under those very weights.
            computed += self._add_logprobs(samples, updates[1:], "old_logprobs")

        self.optimizer.reserve()
        reports, norms = [], []
        for update in updates:
            reports.append(self.backward(samples, update))
            norms.append(self.optimizer.step(learning_rate))
        metrics = _combined(reports) | {"learning_rate": learning_rate, "updates": len(updates)}
        metrics["computed_tokens"] += computed
        metrics["nonfinite_gradient"] = sum(not math.isfinite(norm) for norm in norms)
        return metrics | ({"grad_norm": statistics.fmean(norms)} if norms else {})

    def backward(self, samples: Sequence[Sample], update: Update) -> dict[str, float]:
        """Add the gradient of the update's loss to `optimizer.weights`."""
        samples = [sample for sample in samples if sample.rollout in update]
        computed = micro_batches = 0
        sums = torch.zeros(len(self._metric_names), device=self._model.device)
        for indexes, tokens, logprobs, entropies in self.rank.forward(samples, self._budget):
            members = [samples[index] for index in indexes]
            losses, observed = self._losses(members, logprobs)
            loss = (losses * self._per_token(members, lambda sample: update[sample.rollout])).sum()
            loss.backward()
            observed |= {"loss": loss, "entropy": entropies}
            sums += torch.stack([observed[name].detach().sum().float() for name in self._metric_names])
            computed, micro_batches = computed + tokens, micro_batches + 1

        own = torch.tensor([sum(sample.trained_tokens for sample in samples), computed, micro_batches])
        counts = dict(zip(_COUNTS, self.rank.all_reduce(own).tolist(), strict=True))
        totals = zip(self._metric_names, self.rank.all_reduce(sums).tolist(), strict=True)
        return {name: total / (1 if name == "loss" else counts["tokens"]) for name, total in totals} | counts

    @torch.no_grad()
    def logprobs(self, sequences: Sequence[TokenSequence]) -> tuple[list[PerToken], int]:
        """Each sequence's log-probabilities under the present weights, and the tokens that all ranks computed."""
        found, computed = dict[int, Tensor](), 0
        for indexes, tokens, logprobs, _ in self.rank.forward(sequences, self._budget):
            parts = logprobs.cpu().split([len(sequences[index].positions) for index in indexes])
            found.update(zip(indexes, parts, strict=True))
            computed += tokens
        return [found[i].numpy() for i in range(len(sequences))], int(self.rank.all_reduce(torch.tensor(computed)))

    def logprob_gap(self, samples: Sequence[Sample]) -> dict[str, float]:
        """That metric alone, with no update: the mean absolute difference from the sampler's log-probabilities."""
        pairs = zip(self.logprobs(samples)[0], samples, strict=True)
        gaps = np.concatenate([[], *(np.abs(ours - sample.sampling_logprobs) for ours, sample in pairs)])
        total, count = self.rank.all_reduce(torch.tensor([float(gaps.sum()), len(gaps)])).tolist()
        return {"logprob_gap": total / count} if count else {}

    def adapter_weights(self) -> dict[str, Tensor]:
        """In float32. Every rank must ask."""
        if not self._model.is_sharded:
            return self.optimizer.weights
        parameters = trained_parameters(self._model)
        return {name: self.rank.gather(parameter, torch.float32).cpu() for name, parameter in parameters.items()}

    def checkpoint_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Of a model with no adapter, whole, and as a saved model has them. Every rank must take them all."""
        return checkpoint_weights(self._model.module, self.rank.gather)

    def offload(self) -> None:
        """Move all that is on the GPU to the host, and give its memory back. Call `onload` before anything else."""
        if self._offloaded or self._model.device.type != "cuda":
            return
        own = [*map(self.rank.local, self._model.module.parameters()), *self.optimizer.tensors()]
        own += self._reference.weights if self._reference else []
        self._offloaded = Offloaded(tensor for tensor in own if tensor.is_cuda)
        torch.cuda.empty_cache()

    def onload(self) -> None:
        if self._offloaded:
            self._offloaded.restore()
        self._offloaded = None

    def _losses(self, samples: list[Sample], logprobs: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Each token's loss, and the per-token values that the metrics average."""
        config = self._config
        assert config.clip_low is not None and config.clip_high is not None
        numbers = {sample: number for number, sample in enumerate(samples)}
        old = self._per_token(samples, lambda sample: math.nan if sample.old_logprobs is None else sample.old_logprobs)
        old = torch.where(old.isnan(), logprobs.detach(), old)
        sampling = self._per_token(samples, lambda sample: sample.sampling_logprobs)
        batch = TokenBatch(
            logprobs=logprobs,
            old_logprobs=sampling if self.algorithm.distils else old,
            advantages=self._per_token(samples, lambda sample: sample.advantage),
            sequences=self._per_token(samples, numbers.__getitem__).long(),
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
            observed["kl"] = kl_estimates(logprobs, self._per_token(samples, lambda sample: sample.reference_logprobs))
            losses = losses + config.kl_coefficient * observed["kl"]
        return losses, observed

    def _add_logprobs(self, samples: list[Sample], updates: Sequence[Update], field: str) -> int:
        """Set that field of the updates' samples to their present log-probabilities. Returns the tokens computed."""
        if not updates:
            return 0
        rollouts = set[Hashable]().union(*updates)
        chosen = [index for index, sample in enumerate(samples) if sample.rollout in rollouts]
        logprobs, computed = self.logprobs([samples[index] for index in chosen])
        for index, values in zip(chosen, logprobs, strict=True):
            changes: dict[str, Any] = {field: values}
            samples[index] = replace(samples[index], **changes)
        return computed

    def _per_token(self, samples: list[Sample], value: Callable[[Sample], Any]) -> Tensor:
        values = np.concatenate([np.broadcast_to(value(sample), len(sample.positions)) for sample in samples])
        return torch.tensor(values, dtype=torch.float32, device=self._model.device)


def _combined(reports: list[dict[str, float]]) -> dict[str, float]:
    """The metrics of a step's updates: counts add up, and the rest are averaged by tokens."""
    counts: dict[str, float] = {name: sum(report[name] for report in reports) for name in _COUNTS}
    names = [name for report in reports[:1] for name in report if name not in _COUNTS]
    return counts | {name: sum(each[name] * each["tokens"] for each in reports) / counts["tokens"] for name in names}


def _checkpoint_layers(module: torch.nn.Module) -> None:
    # transformers' own switch works only in training mode, which would bring dropout with it.
    def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return original(*args, **kwargs)
        # Recurrent layers find the pass's segments in the context.
        return checkpoint(partial(copy_context().run, original, **kwargs), *args, use_reentrant=False)

    for layer in module.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            layer.forward = partial(forward, layer.forward)
