"""One training step on one rank: from samples and their planned updates to new weights.

With several ranks, each has only its own samples. All call the same methods in the same order, with as many updates.
"""

import math
import statistics
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from tidemill.core.errors import StepInterrupted
from tidemill.model.language_model import LanguageModel
from tidemill.model.loading.saving import checkpoint_weights, save_merged, save_module
from tidemill.trainer.config import TrainerConfig
from tidemill.trainer.losses import cross_entropy
from tidemill.trainer.objective import Objective, per_token
from tidemill.trainer.optimizer import Optimizer, trained_parameters
from tidemill.trainer.packing import TokenSequence
from tidemill.trainer.ranks.offload import Offloaded
from tidemill.trainer.ranks.rank import Rank
from tidemill.trainer.reference import Reference
from tidemill.trainer.samples import PerToken, Sample
from tidemill.trainer.updates import Update

_COUNTS = ("tokens", "computed_tokens", "micro_batches")
# Of the weights' root mean square, which in a pretrained model is about 0.01 to 0.1.
_SUSPECT_SIZE, _BLOWN_UP_SIZE = 1.0, 1e3


class Trainer:
    def __init__(
        self, model: LanguageModel, config: TrainerConfig, rank: Rank | None = None, *, keeps_reference: bool = False
    ) -> None:
        """With `keeps_reference`, it has one without a KL penalty too, which then stays in the host's memory."""
        self._model = model
        self.rank = rank or Rank(model)
        self._config = config
        self._objective = Objective(config)
        self.algorithm = self._objective.algorithm
        self.optimizer = Optimizer(model, config, self.rank)
        self._reference: Reference | None = None
        if config.kl_coefficient or keeps_reference:
            self._reference = Reference(model, self.rank, offloads=config.offload or not config.kl_coefficient)
        self._offloaded: Offloaded | None = None
        # The plain path shares nothing, so there a micro-batch is one sequence.
        self._budget = 1 if model.plain_reason else config.micro_batch_tokens_on(model.device.type)
        model.uses_flex = config.flex_attention and model.device.type == "cuda"
        if config.checkpoints_on(model.device.type):
            _checkpoint_layers(model.module)

    def step(self, samples: Sequence[Sample], updates: Sequence[Update], learning_rate: float) -> dict[str, float]:
        """Make the updates that `plan_updates` gave, and return the step's metrics."""
        samples = list(samples)
        computed = self.add_reference_logprobs(samples, updates) if self._config.kl_coefficient else 0
        if self.algorithm.token_losses is not cross_entropy:
            # The first update needs no such pass, since its own is under those very weights.
            computed += self._add_logprobs(samples, updates[1:], "old_logprobs")

        self.optimizer.reserve()
        reports, norms = [], []
        for update in updates:
            reports.append(self.backward(samples, update))
            self.rank.interrupt = None
            norms.append(self.optimizer.step(learning_rate))
        metrics = _combined(reports) | {"learning_rate": learning_rate, "updates": len(updates)}
        metrics["computed_tokens"] += computed
        metrics["nonfinite_gradient"] = sum(not math.isfinite(norm) for norm in norms)
        return metrics | ({"grad_norm": statistics.fmean(norms)} if norms else {})

    @contextmanager
    def interruptible(self, interrupt: threading.Event) -> Iterator[None]:
        """Once any rank's event is set, a `step` in the block raises `StepInterrupted`, if it has made no update."""
        self.rank.interrupt = interrupt
        try:
            yield
        except StepInterrupted:
            self.optimizer.take_gradient()
            raise
        finally:
            self.rank.interrupt = None

    def backward(
        self, samples: Sequence[Sample], update: Update, objective: Objective | None = None
    ) -> dict[str, float]:
        """Add the gradient of the update's loss to `optimizer.weights`. By default, that loss is the config's."""
        samples, objective = [sample for sample in samples if sample.rollout in update], objective or self._objective
        computed = micro_batches = 0
        sums = torch.zeros(len(objective.metric_names), device=self._model.device)
        for indexes, tokens, logprobs, entropies in self.rank.forward(samples, self._budget):
            members = [samples[index] for index in indexes]
            losses, observed = objective.token_losses(members, logprobs)
            loss = (losses * per_token(members, lambda sample: update[sample.rollout], losses.device)).sum()
            loss.backward()
            observed |= {"loss": loss, "entropy": entropies}
            sums += torch.stack([observed[name].detach().sum().float() for name in objective.metric_names])
            computed, micro_batches = computed + tokens, micro_batches + 1

        own = torch.tensor([sum(sample.trained_tokens for sample in samples), computed, micro_batches])
        counts = dict(zip(_COUNTS, self.rank.all_reduce(own).tolist(), strict=True))
        totals = zip(objective.metric_names, self.rank.all_reduce(sums).tolist(), strict=True)
        return {
            name: total / (1 if name == "loss" else counts["tokens"] or math.nan) for name, total in totals
        } | counts

    @torch.no_grad()
    def logprobs(self, sequences: Sequence[TokenSequence]) -> tuple[list[PerToken], int]:
        """Each sequence's log-probabilities under the present weights, and the tokens that all ranks computed."""
        found, computed = dict[int, Tensor](), 0
        for indexes, tokens, logprobs, _ in self.rank.forward(sequences, self._budget):
            parts = logprobs.cpu().split([len(sequences[index].positions) for index in indexes])
            found.update(zip(indexes, parts, strict=True))
            computed += tokens
        return [found[i].numpy() for i in range(len(sequences))], int(self.rank.all_reduce(torch.tensor(computed)))

    def as_reference(self) -> AbstractContextManager[None]:
        """Within the block, `logprobs` gives those of the starting model."""
        assert self._reference
        if self._reference.weights:  # which may be copied over the policy's
            self.optimizer.until_read(only_weights=True)
        return self._reference.in_place()

    def add_reference_logprobs(self, samples: list[Sample], updates: Sequence[Update]) -> int:
        """Give the updates' samples what a KL penalty needs. Returns the tokens computed."""
        with self.as_reference():
            return self._add_logprobs(samples, updates, "reference_logprobs")

    def logprob_gap(self, samples: Sequence[Sample]) -> dict[str, float]:
        """That metric alone, with no update: the mean absolute difference from the sampler's log-probabilities."""
        pairs = zip(self.logprobs(samples)[0], samples, strict=True)
        gaps = np.concatenate([[], *(np.abs(ours - sample.sampling_logprobs) for ours, sample in pairs)])
        total, count = self.rank.all_reduce(torch.tensor([float(gaps.sum()), len(gaps)])).tolist()
        return {"logprob_gap": total / count} if count else {}

    def find_divergence(self, probe: TokenSequence | None, *, is_thorough: bool = False) -> float | None:
        """The weights' root mean square, if they are not finite, or too large to train. Call it between steps.

        Large weights, or any with `is_thorough`, must also give the `probe` a finite gradient.
        """
        if not (size := self.optimizer.weight_size()) < _BLOWN_UP_SIZE:
            return size
        if not (probe and (is_thorough or size > _SUSPECT_SIZE)):
            return None
        for _, _, logprobs, _ in self.rank.forward([probe], self._budget):
            logprobs.mean().backward()
        norm = self.optimizer.gradient_norm()
        self.optimizer.take_gradient()
        return None if norm.isfinite() else size

    def adapter_weights(self) -> dict[str, Tensor]:
        """In float32. Every rank must ask."""
        if not self._model.is_sharded:
            return self.optimizer.weights
        parameters = trained_parameters(self._model)
        return {name: self.rank.gather(parameter, torch.float32).cpu() for name, parameter in parameters.items()}

    def checkpoint_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Of a model with no adapter, whole, and as a saved model has them. Every rank must take them all."""
        return checkpoint_weights(self._model.module, self.rank.gather)

    def save_model(self, folder: Path, base: Path, base_name: str, *, merges: bool, for_server: bool = False) -> None:
        """Write the whole model or its adapter. `base` is the folder that it was loaded from. Every rank must ask."""
        model, is_writer = self._model, not self.rank.index
        if model.adapter is None:
            weights = self.checkpoint_weights()
            try:
                if is_writer:
                    save_module(model.module, folder, model.dtype, weights)
            finally:
                deque(weights, maxlen=0)  # the ranks gather each weight together, also after a failed write
        else:
            own, place = self.adapter_weights(), folder / "adapter" if merges else folder
            if is_writer:
                model.adapter.save(place, own, base_name, for_server=for_server)
            if is_writer and merges:
                save_merged(model.module, base, place, folder)

    def offload(self) -> None:
        """Move all that is on the GPU to the host, and give its memory back. Call `onload` before anything else."""
        if self._offloaded or self._model.device.type != "cuda":
            return
        self.optimizer.until_read()
        own = [*map(self.rank.local, self._model.module.parameters()), *self.optimizer.tensors()]
        own += self._reference.weights if self._reference else []
        self._offloaded = Offloaded(tensor for tensor in own if tensor.is_cuda)
        torch.cuda.empty_cache()

    def onload(self) -> None:
        if self._offloaded:
            self._offloaded.restore()
        self._offloaded = None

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
