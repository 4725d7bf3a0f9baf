"""The options of `[engine]`."""

from dataclasses import dataclass
from typing import Literal

from tidemill.core.options import Options, option


@dataclass(frozen=True, kw_only=True)
class EngineConfig(Options):
    """What samples the completions, and how much at once. See [scaling up](../how-to/scale-up.md)."""

    replicas: int = option(
        0, "Engines separate from the trainer. With none, the trainer's process samples too.", resumable=True, ge=0
    )
    kind: Literal["embedded", "vllm", "sglang"] = option(
        "embedded", "What runs in each replica, and in the engines of a fleet's blocks.", resumable=True
    )
    urls: list[str] = option([], "Servers of that kind that you have started, each as one more engine.", resumable=True)
    command: list[str] = option(
        [],
        'Starts a server, with any flags of your own. By default `["vllm", "serve"]` or `["sglang", "serve"]`.',
        resumable=True,
    )
    gpus: int = option(1, "GPUs of each server that the run starts, in tensor parallel.", resumable=True, ge=1)
    colocate: bool = option(
        False, "The servers share the GPUs of the trainer's ranks, and sleep while it works.", resumable=True
    )
    weight_sync: Literal["files", "broadcast"] = option(
        "files",
        "How servers get new weights: through the run's folder, or from the trainer's memory over NCCL or gloo.",
        resumable=True,
    )
    start_timeout_s: float = option(1800.0, "How long a server may take to start.", resumable=True, gt=0)
    max_sequences: int = option(256, "The most completions in one batch of an embedded engine.", resumable=True, ge=1)
    max_step_tokens: int = option(
        2048, "The most tokens in one forward pass. Longer prompts take several passes.", resumable=True, ge=1
    )
    cache_tokens: int | None = option(
        None,
        "The size of an embedded engine's KV cache. By default, what fits in 2 GiB on a CPU, or "
        "[most of what is free](../how-to/fit-a-large-model.md#what-takes-the-memory) on a GPU.",
        resumable=True,
        ge=2,
    )
    burst_tokens: int | None = option(
        None,
        "Tokens that an embedded engine samples for each completion before it reads them from the device. The "
        "completions are the same. By default 8 on CUDA, and otherwise 1.",
        resumable=True,
        ge=1,
        le=256,
    )
    cuda_graphs: bool = option(
        False, "On CUDA, replay a burst's kernels as a graph. Not for GPT-2 or mixtures of experts.", resumable=True
    )

    @property
    def separate_engines(self) -> int:
        """The number of separate engines, not counting those on a fleet's nodes."""
        return self.replicas + len(self.urls)
