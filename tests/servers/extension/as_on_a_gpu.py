"""Imported by vLLM's worker, as `--worker-extension-cls as_on_a_gpu.Extension`. It fills in what a CPU worker lacks."""

import torch
from vllm.v1.worker.cpu_worker import CPUWorker


class Extension:
    pass


def sleep(worker, level=1):
    """A GPU's worker loses its weights at level 2, and this one would keep them."""
    if level == 2:
        for weight in worker.model_runner.get_model().parameters():
            weight.data.fill_(torch.nan)


CPUWorker.sleep = sleep
