"""The peak of a rank's tensors in a real training step on fake tensors, which have shapes and take no memory.

The step takes the choices that it does on CUDA. What a kernel allocates for itself is not seen.
"""

import weakref
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.run.memory import large
from tidemill.model import adapter, language_model
from tidemill.model.acceleration import Acceleration
from tidemill.model.attention import kernels
from tidemill.model.attention.interface import IMPLEMENTATION
from tidemill.model.language_model import LanguageModel, blank_module
from tidemill.model.loading import lora_targets
from tidemill.model.loading.placing import CPU, Destination, Shard
from tidemill.model.output_layer import OutputLayer
from tidemill.model.recurrent.interface import has_known_functions
from tidemill.run.memory.estimate import GB, estimate
from tidemill.run.memory.job import Machine
from tidemill.trainer import config as trainer_config
from tidemill.trainer.packing import TokenSequence
from tidemill.trainer.ranks.fsdp import FsdpRank
from tidemill.trainer.trainer import Trainer


class LiveBytes(TorchDispatchMode):
    """Counts each storage from the operation that makes it until it is freed."""

    def __init__(self):
        super().__init__()
        self.now = self.peak = 0
        self._sizes = {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes again, with the local tensors
        result = operation(*args, **kwargs or {})
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor) and not (each.is_sparse or each.device.type == "meta"):
                self.note(each.untyped_storage())
        return result

    def note(self, storage):
        if (key := id(storage)) not in self._sizes:
            weakref.finalize(storage, self._free, key)
        self.now += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key], self.peak = storage.nbytes(), max(self.peak, self.now)

    def _free(self, key):
        self.now -= self._sizes.pop(key)


def _as_on_cuda(live):
    """The probes need values, so their usual results stand in for them."""
    resize = torch.UntypedStorage.resize_

    def resized(storage, size):  # which is how FSDP frees what it has gathered
        resize(storage, size)
        live.note(storage)

    def fast_path(model):
        model.module.set_attn_implementation(IMPLEMENTATION)
        model.state_shapes = [()] * has_known_functions(model.module)

    return [
        patch.object(torch.UntypedStorage, "resize_", resized),
        patch.object(dist, "all_reduce"),
        patch.object(torch.nn.Module, "to", lambda module, *_, **__: module),  # which fake parameters refuse
        patch.object(kernels, "has_varlen_flash", return_value=True),
        patch.dict(trainer_config.CHUNK_LOGITS, cpu=trainer_config.CHUNK_LOGITS["cuda"]),
        patch.object(lora_targets, "_unfit", return_value={}),
        patch.object(language_model, "find_output_layer", OutputLayer),
        patch.object(language_model, "accelerate", return_value=Acceleration()),
        patch.object(language_model, "check_causal"),
        patch.object(language_model, "has_exact_cache"),
        patch.object(LanguageModel, "_try_fast_path", fast_path),
    ]


def traced_peak(folder, config, tokens):
    """Of a rank in bfloat16 that trains on a short sequence, and then on one of this length. `config` is a run's."""
    live, train, lora = LiveBytes(), config.train, config.model.lora
    with ExitStack() as stack:
        if train.ranks > 1:
            dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=train.ranks)
            stack.callback(dist.destroy_process_group)
            stack.enter_context(
                patch(
                    "tidemill.trainer.ranks.fsdp.init_device_mesh",
                    return_value=dist.init_device_mesh("cpu", (train.ranks,)),
                )
            )
        for each in [*_as_on_cuda(live), FakeTensorMode(allow_non_fake_inputs=True), live]:
            stack.enter_context(each)
        module = blank_module(folder, CPU, torch.bfloat16)
        place = Destination(CPU, torch.bfloat16, bool(lora.rank), Shard(0, train.ranks) if train.ranks > 1 else None)
        for name, parameter in module.named_parameters():
            place.place(module, name, parameter)
        model = LanguageModel(module, torch.bfloat16, adapter.add_adapter(module, lora), place)
        trainer = Trainer(model, train, FsdpRank(model) if place.shard else None)
        trainer.optimizer.reserve()
        live.peak = live.now
        sequences = [
            TokenSequence(np.full(length, length % 2), np.arange(1, length), 1.0) for length in (2, tokens + 1)
        ]
        for _, _, logprobs, _ in trainer.rank.forward(sequences, 1):
            logprobs.sum().backward()
        return live.peak - (_offloaded_bytes(trainer) if train.offload else 0)


def trace_and_estimate(folder, tokens, settings):
    """The estimate leaves out the runtime, which no trace sees."""
    job = large.job(folder, tokens, {"train.activation_checkpointing": True} | settings)
    trainer = estimate(job, Machine(job.config.train.ranks, 80 * GB)).processes[0]
    return traced_peak(folder, job.config, tokens), trainer.peak(trainer.device) - trainer.device["runtime"]


def _offloaded_bytes(trainer):
    assert trainer.rank.world_size == 1
    return sum(
        each.nbytes
        for each in [*trainer.optimizer.tensors(), *(trainer._reference.weights if trainer._reference else [])]
    )
