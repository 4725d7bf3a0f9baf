"""Which of our kernels serve a model on this machine, and why the others don't."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tidemill.model.attention.decoding import why_no_cuda_kernel
from tidemill.model.attention.layout import PathTable
from tidemill.model.cpu import kernels
from tidemill.model.cpu.linear import speed_up_linear_layers
from tidemill.model.cpu.norm import speed_up_norms

# A narrower model stays in the processor's cache, and wouldn't repay compiling the kernels.
_KERNEL_WIDTH = 256


@dataclass(frozen=True)
class Acceleration:
    has_kernels: bool = False
    fallback_reason: str | None = None
    """Completes "The CPU kernels are not in use, because ...". None if they are in use, or would gain nothing."""
    decode_step: Callable[[Tensor, PathTable, list[Tensor]], Tensor] | None = None
    """From tokens to final hidden states in one call, which also fills their slots in each layer's keys and values."""


def accelerate(module: Any, dtype: torch.dtype, key_shapes: list[tuple[int, ...]], *, is_sharded: bool) -> Acceleration:
    """Have the module's layers call the kernels. `key_shapes` are a slot's, and empty on the plain path."""
    embedding, head = module.get_input_embeddings(), module.get_output_embeddings()
    if module.device.type == "cuda" and key_shapes and not is_sharded:
        reason = why_no_cuda_kernel(dtype, *max(key_shapes, key=lambda shape: shape[1]))
        return Acceleration(reason is None, reason)
    if module.device.type != "cpu":
        return Acceleration()
    is_wide = embedding.weight.shape[1] >= _KERNEL_WIDTH
    if dtype != torch.float32:
        reason = f"they compute only in float32, and the model is in {str(dtype).removeprefix('torch.')}"
        return Acceleration(fallback_reason=reason if is_wide else None)
    reason = kernels.unavailable_reason() if is_wide else None
    speed_up_linear_layers(module, with_kernel=(has_kernels := is_wide and not reason))
    if has_kernels:
        speed_up_norms(module)
    # A tied embedding's sparse gradient is added to the output layer's, so no second dense one is allocated.
    embedding.sparse = embedding.weight is getattr(head, "weight", None) and not is_sharded
    return Acceleration(has_kernels, reason)
