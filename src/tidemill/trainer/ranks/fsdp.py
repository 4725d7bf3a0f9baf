"""One of several ranks that share a model through FSDP2: each holds some rows of every weight.

Every rank makes the same calls in the same order. Each layer's weights are gathered for every pass, so a rank that
has fewer micro-batches than another makes up the number with dummy ones.
Nothing that passes between ranks is pickled.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers.modeling_layers import GradientCheckpointingLayer

from tidemill.core.errors import StepInterrupted
from tidemill.model.language_model import LanguageModel
from tidemill.model.loading.placing import Shard
from tidemill.trainer.logprobs import token_logprobs
from tidemill.trainer.packing import MicroBatch, TokenSequence, pack
from tidemill.trainer.ranks.rank import ForwardPass, Rank

# A rank may be far behind, as when it reads the model from a cold disk. One that has died is noticed through Ray.
_TIMEOUT = timedelta(hours=12)
(_DUMMY,) = pack([TokenSequence(np.zeros(2, dtype=np.int64), np.array([1]), 1.0)], 1)


def join_process_group(rendezvous: Path, rank: int, world_size: int, device: torch.device) -> None:
    """Join the other ranks through a file, since torch's usual TCP store would listen on every address."""
    backend, gpu = ("nccl", torch.device("cuda", 0)) if device.type == "cuda" else ("gloo", None)
    store = dist.FileStore(str(rendezvous), -1)  # type: ignore[attr-defined]
    store.set_timeout(_TIMEOUT)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, device_id=gpu, timeout=_TIMEOUT)


class _Scorer(nn.Module):
    """FSDP's root. The output layer is called once for each chunk of logits, so it must be gathered around them all."""

    def __init__(self, model: LanguageModel) -> None:
        super().__init__()
        self.module, self._model = model.module, model

    def forward(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        return token_logprobs(self._model, batch)


class FsdpRank(Rank):
    """Make it after `join_process_group`, from a model that was loaded to be sharded."""

    def __init__(self, model: LanguageModel, *, offloads: bool = False) -> None:
        super().__init__(model)
        self.index, self.world_size = self._shard = Shard(dist.get_rank(), dist.get_world_size())
        options: dict[str, Any] = {
            "mesh": init_device_mesh(model.device.type, (self.world_size,)),
            "mp_policy": MixedPrecisionPolicy(model.dtype, torch.float32, cast_forward_inputs=False),
            # Pinned, each tensor would take the next power of two.
            "offload_policy": CPUOffloadPolicy(pin_memory=False) if offloads else OffloadPolicy(),
        }
        for layer in [each for each in model.module.modules() if isinstance(each, GradientCheckpointingLayer)][::-1]:
            with self._filled(layer):
                fully_shard(layer, **options)
        with self._filled(model.module):
            self._root = cast(Any, fully_shard(_Scorer(model), reshard_after_forward=False, **options))
        # FSDP notes on its first pass which weights are trained, and the first real one may have the adapter off.
        with torch.no_grad():
            self._root(_DUMMY)
        self._root.reshard()
        self._master_weights: list[tuple[Any, Tensor]] = []

    def forward(self, sequences: Sequence[TokenSequence], budget: int) -> Iterator[ForwardPass]:
        everything = list(range(len(sequences)))
        batches = [
            replace(batch, members=[part[member] for member in batch.members])
            # On the plain path each sequence is a pass of its own, also where two are equal.
            for part in ([[index] for index in everything] if self._model.plain_reason else [everything])
            for batch in pack([sequences[index] for index in part], budget)
        ]
        most = torch.tensor(len(batches), device=self._model.device)
        dist.all_reduce(most, dist.ReduceOp.MAX)
        is_interrupted = False
        for batch in batches + [_DUMMY] * (int(most) - len(batches)):
            if is_interrupted := self._is_interrupted():
                break
            logprobs, entropies = self._root(batch)
            if batch is not _DUMMY:
                # A copy, since FSDP would take any gradient with respect to its own output for the backward pass.
                yield ForwardPass(batch.members, len(batch.tokens), logprobs.clone(), entropies)
            elif torch.is_grad_enabled():
                (0 * logprobs.sum()).backward()
        self._root.reshard()
        for parameter, weight in self._master_weights:
            if parameter.grad is not None:
                gradient = parameter.grad.to_local().mul_(self.world_size)  # FSDP averages over the ranks
                weight.grad, parameter.grad = gradient if weight.grad is None else weight.grad.add_(gradient), None
        if is_interrupted:
            raise StepInterrupted

    def all_reduce(self, values: Tensor) -> Tensor:
        dist.all_reduce(total := values.to(self._model.device, copy=True))
        return total.to(values.device)

    def master_weight(self, name: str, parameter: Any) -> Tensor:
        self._master_weights.append((parameter, weight := parameter.detach().to_local()))
        return weight

    def first_row(self, parameter: Tensor) -> int:
        return self._shard.rows(parameter).start

    def gather(self, parameter: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Every rank must ask."""
        values: Any = parameter.detach()
        if not isinstance(parameter, DTensor):
            return values
        dtype = (dtype or self._model.dtype) if parameter.is_floating_point() else parameter.dtype
        return values.to(self._model.device, dtype).full_tensor()

    def local(self, tensor: Tensor) -> Tensor:
        return cast(Any, tensor.detach()).to_local() if isinstance(tensor, DTensor) else tensor

    @contextmanager
    def _filled(self, module: nn.Module) -> Iterator[None]:
        """FSDP takes its rows from whole weights. Within the block, the module's are whole, and have those rows."""
        waiting = [each for each in module.parameters() if each in self._model.shards]
        for parameter in waiting:
            parameter.data = parameter.new_empty(parameter.shape)
            parameter.data[self._shard.rows(parameter)] = self._model.shards.pop(parameter)
        yield
        for parameter in waiting:  # FSDP has put others in their place
            parameter.data = parameter.new_empty(0)
