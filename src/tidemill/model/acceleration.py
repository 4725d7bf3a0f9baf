"""Which fused kernels serve a model on this machine, and why others don't."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tidemill.model.attention.decoding import why_no_cuda_kernel
from tidemill.model.cpu import elementwise, kernels
from tidemill.model.cpu.decode_step import DecodeStep, Unsuited
from tidemill.model.cpu.linear import choose_products, speed_up_linear_layers
from tidemill.model.cpu.llama import fuse
from tidemill.model.loading.layers import RMSNorm, rms_norms, swiglu_layers

# A narrower model stays in the processor's cache, and wouldn't repay compiling the kernels.
_KERNEL_WIDTH = 256


@dataclass(frozen=True)
class Acceleration:
    has_kernels: bool = False
    fallback_reason: str | None = None
    """Completes "The CPU kernels are not in use, because ...". None if they are in use, or would gain nothing."""
    decode_step: DecodeStep | None = None
    unfused_reason: str | None = None
    """Completes "The fused decode step is not in use, because ...". None unless the other CPU kernels are."""


def accelerate(module: Any, dtype: torch.dtype, key_shapes: list[tuple[int, ...]], *, is_sharded: bool) -> Acceleration:
    """Have the module's layers call the kernels. `key_shapes` are a slot's, and empty on the plain path."""
    decodes = bool(key_shapes) and not is_sharded
    if module.device.type == "cuda":
        for norm in rms_norms(module):
            if not norm.offset:  # adding it would round the weight
                norm.layer.forward = partial(_normalize, _through_torch, norm, dtype)
        reason = why_no_cuda_kernel(dtype, *max(key_shapes, key=lambda shape: shape[1])) if decodes else None
        return Acceleration(decodes and not reason, reason)
    return _on_cpu(module, dtype, decodes, is_sharded) if module.device.type == "cpu" else Acceleration()


def _on_cpu(module: Any, dtype: torch.dtype, decodes: bool, is_sharded: bool) -> Acceleration:
    embedding, head = module.get_input_embeddings(), module.get_output_embeddings()
    is_wide = embedding.weight.shape[1] >= _KERNEL_WIDTH
    reason = kernels.unavailable_reason(dtype) if is_wide else None
    has_kernels = is_wide and not reason
    if has_kernels or dtype == torch.float32:
        speed_up_linear_layers(module, dtype, choose_products(dtype, with_kernels=has_kernels))
    # A tied embedding's sparse gradient is added to the output layer's, so no second dense one is allocated.
    embedding.sparse = embedding.weight is getattr(head, "weight", None) and dtype == torch.float32 and not is_sharded
    if not has_kernels:
        return Acceleration(fallback_reason=reason)

    norms = {norm.layer: norm for norm in rms_norms(module)}
    for layer, norm in norms.items():
        layer.forward = partial(_normalize, elementwise.rms_norm, norm, dtype)
    for layer in swiglu_layers(module):
        layer.forward = partial(_swiglu, layer, dtype)
    if not decodes:
        return Acceleration(has_kernels=True)
    try:
        return Acceleration(has_kernels=True, decode_step=fuse(module, dtype, norms))
    except Unsuited as error:
        return Acceleration(has_kernels=True, unfused_reason=str(error))


def _normalize(kernel: Callable[..., Tensor], norm: RMSNorm, dtype: torch.dtype, hidden_states: Tensor) -> Tensor:
    weight = norm.layer.weight
    if hidden_states.dtype is dtype and weight.dtype is dtype:
        return kernel(hidden_states, weight, norm.epsilon, norm.offset)
    return type(norm.layer).forward(norm.layer, hidden_states)


def _through_torch(input: Tensor, weight: Tensor, epsilon: float, _: float) -> Tensor:
    """One launch on CUDA, where a model's own layer makes eight."""
    return F.rms_norm(input, weight.shape, weight, epsilon)


def _swiglu(layer: Any, dtype: torch.dtype, hidden_states: Tensor) -> Tensor:
    gate, up = layer.gate_proj(hidden_states), layer.up_proj(hidden_states)
    return layer.down_proj(elementwise.swiglu(gate, up) if gate.dtype is up.dtype is dtype else F.silu(gate) * up)
