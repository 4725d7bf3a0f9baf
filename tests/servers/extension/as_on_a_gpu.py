"""Imported by vLLM's worker, as `--worker-extension-cls as_on_a_gpu.Extension`. It fills in what a CPU worker lacks."""

import json
from types import SimpleNamespace

import torch
import torch.distributed as dist
from vllm.distributed.weight_transfer import nccl_common
from vllm.v1.worker.cpu_worker import CPUWorker


class Extension:
    pass


def sleep(worker, level=1):
    """A GPU's worker loses its weights at level 2, and this one would keep them."""
    if level == 2:
        for weight in worker.model_runner.get_model().parameters():
            weight.data.fill_(torch.nan)


def join_over_gloo(nccl_id, rank, world_size, device):
    """In place of NCCL's communicator. The id spells out the name of a `Channel` and its store's port."""
    name, port = json.loads(nccl_id)
    store = dist.TCPStore("127.0.0.1", port)
    for prefix in (name, f"{name}/", "cpu/"):
        store = dist.PrefixStore(prefix, store)
    group = dist.ProcessGroupGloo(store, rank, world_size)
    return SimpleNamespace(broadcast=lambda tensor, src, stream: group.broadcast(tensor, src).wait(), destroy=list)


CPUWorker.sleep = sleep
nccl_common.uid_init_process_group = join_over_gloo
torch.accelerator.current_device_index = torch.accelerator.current_stream = torch.accelerator.empty_cache = lambda: None
