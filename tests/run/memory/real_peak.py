"""`python -m tests.run.memory.real_peak CASE` trains one rank on this GPU, and prints its peaks beside the estimate.

The model has its real shape and random weights. Other ranks are stood in for by torch's fake process group, which
allocates what FSDP would and sends nothing.
"""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.run.memory import large
from tidemill.model.device import use_expandable_segments
from tidemill.model.language_model import load_model
from tidemill.model.loading.placing import Shard
from tidemill.run.memory.estimate import estimate
from tidemill.run.memory.job import Machine
from tidemill.run.memory.measuring import this_machine
from tidemill.trainer.ranks.fsdp import FsdpRank
from tidemill.trainer.samples import Sample
from tidemill.trainer.trainer import Trainer

CASES = {"all of 0.6B": ("qwen3-0.6b", 8192, {})} | large.TARGETS


def peaks(folder, name, tokens, settings):
    job, here = large.job(large.save(folder, name), tokens, settings), this_machine("cuda")
    train, figures = job.config.train, {"tokens": tokens}
    trainer = estimate(job, Machine(train.ranks, here.gpu_bytes)).processes[0]
    figures |= {"gpu_estimate": trainer.peak(trainer.device), "host_estimate": trainer.peak(trainer.host)}
    if figures["gpu_estimate"] > here.gpu_bytes or figures["host_estimate"] > here.host_bytes:
        return figures

    total = torch.cuda.mem_get_info()[1]
    shard, started = Shard(0, train.ranks) if train.ranks > 1 else None, time.perf_counter()
    if shard:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=train.ranks)
    model = load_model(large.add_zero_weights(folder), job.config.model, shard, offloads=train.offload)
    ours = Trainer(model, train, FsdpRank(model) if shard else None)
    figures |= {"load_s": time.perf_counter() - started, "loading": torch.cuda.max_memory_allocated()}
    for parameter in model.module.parameters():
        ours.rank.local(parameter).data.normal_(0, 0.02)

    # The short one comes first, so that the gradients are there beside the long one's activations.
    ids = [np.zeros(16, np.int64), np.random.default_rng(0).integers(1, model.vocab_size, tokens + 1)]
    samples = [
        Sample(each, np.arange(1, len(each)), 1.0, np.zeros(len(each) - 1), 1.0, i) for i, each in enumerate(ids)
    ]
    started = time.perf_counter()
    ours.step(samples, [{0: 1.0, 1: 1.0}], 1e-6)
    torch.cuda.synchronize()
    outside = total - torch.cuda.mem_get_info()[0] - torch.cuda.memory_reserved()  # CUDA's context, above all
    figures |= {"step_s": time.perf_counter() - started, "tensors": torch.cuda.max_memory_allocated()}
    host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return figures | {"gpu": torch.cuda.max_memory_reserved() + outside, "host": host}


if __name__ == "__main__":
    use_expandable_segments()
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(peaks(Path(scratch), *CASES[sys.argv[1]])))
