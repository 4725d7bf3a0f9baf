"""Which fused kernels serve a model on this machine, and why others don't."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tidemill.model.attention.decoding import why_no_cuda_kernel
from tidemill.model.attention.kernels import has_varlen_flash
from tidemill.model.cpu import elementwise, processor
from tidemill.model.cpu.decode_step import DecodeStep, Unsuited
from tidemill.model.cpu.experts import speed_up_experts
from tidemill.model.cpu.linear import choose_products, speed_up_linear_layers
from tidemill.model.cpu.llama import fuse
from tidemill.model.cpu.self_check import why_no_kernels
from tidemill.model.loading.layers import RMSNorm, rms_norms, swiglu_layers
from tidemill.model.recurrent.interface import missing_packages

# A narrower model stays in the processor's cache, and wouldn't repay compiling the kernels.
_KERNEL_WIDTH = 256
_NO_BFLOAT16 = "This processor has neither AMX nor AVX-512 BF16, so it computes bfloat16 products in float32."
_NO_FLASH = (
    "FlashAttention is not in use, because it needs bfloat16, a GPU from Ampere on, heads of 256 at most and scores "
    "with no soft cap."
)


@dataclass(frozen=True)
class Acceleration:
    has_kernels: bool = False
    decode_step: DecodeStep | None = None
    notices: tuple[str, ...] = ()
    """For the user: what is not in use, and why. Kernels that would gain nothing get none."""


def accelerate(module: Any, dtype: torch.dtype, key_shapes: list[tuple[int, ...]], *, is_sharded: bool) -> Acceleration:
    """Have the module's layers call the kernels. `key_shapes` are a slot's, and empty on the plain path."""
    decodes = bool(key_shapes) and not is_sharded
    if module.device.type == "cuda":
        return _on_cuda(module, dtype, key_shapes, decodes)
    return _on_cpu(module, dtype, decodes, is_sharded) if module.device.type == "cpu" else Acceleration()


def has_recurrent_kernels(module: Any) -> bool:
    """Those of the CPU, which compute in float32 whatever the model's type."""
    return module.device.type == "cpu" and _is_wide(module) and not why_no_kernels(torch.float32)


def _is_wide(module: Any) -> bool:
    return module.get_input_embeddings().weight.shape[1] >= _KERNEL_WIDTH


def _on_cuda(module: Any, dtype: torch.dtype, key_shapes: list[tuple[int, ...]], decodes: bool) -> Acceleration:
    for norm in rms_norms(module):
        if not norm.offset:  # adding it would round the weight
            norm.layer.forward = partial(_normalize, _through_torch, norm, dtype)
    notices, reason = [], None
    if missing := missing_packages(module):
        notices.append(f"The fused kernels for recurrent layers are not in use, because {missing[0]} is not installed.")
    if key_shapes:
        kv_heads, dim = max(key_shapes, key=lambda shape: shape[1])
        reason = why_no_cuda_kernel(dtype, kv_heads, dim) if decodes else None
        notices += [f"The CUDA kernels are not in use, because {reason}."] if reason else []
        is_capped = bool(getattr(module.config.get_text_config(), "attn_logit_softcapping", None))
        notices += [] if has_varlen_flash(module.device, dtype, dim) and not is_capped else [_NO_FLASH]
    return Acceleration(decodes and not reason, notices=tuple(notices))


def _on_cpu(module: Any, dtype: torch.dtype, decodes: bool, is_sharded: bool) -> Acceleration:
    embedding, head = module.get_input_embeddings(), module.get_output_embeddings()
    reason = why_no_kernels(dtype) if _is_wide(module) else None
    has_kernels = _is_wide(module) and not reason
    if has_kernels or dtype == torch.float32:
        speed_up_linear_layers(module, dtype, choose_products(dtype, with_kernels=has_kernels))
    # A tied embedding's sparse gradient is added to the output layer's, so no second dense one is allocated.
    embedding.sparse = embedding.weight is getattr(head, "weight", None) and dtype == torch.float32 and not is_sharded
    if not has_kernels:
        return Acceleration(notices=(f"The CPU kernels are not in use, because {reason}.",) if reason else ())

    norms = {norm.layer: norm for norm in rms_norms(module)}
    for layer, norm in norms.items():
        layer.forward = partial(_normalize, elementwise.rms_norm, norm, dtype)
    for layer in (mlps := set(swiglu_layers(module))):
        layer.forward = partial(_swiglu, layer, dtype)
    notices = [_NO_BFLOAT16] if dtype == torch.bfloat16 and not processor.has_avx512_bf16() else []
    if not is_sharded and (reason := speed_up_experts(module, dtype)):
        notices.append(f"The kernel for experts is not in use, because {reason}.")
    decode_step = None
    try:
        decode_step = fuse(module, dtype, norms, mlps) if decodes else None
    except Unsuited as error:
        notices.append(f"The fused decode step is not in use, because {error}.")
    return Acceleration(True, decode_step, tuple(notices))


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
