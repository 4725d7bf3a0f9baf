"""Linear layers that send each product to whatever is fastest for its number of rows.

torch's BLAS library is slow for the few rows of a decode step, which therefore go through our own kernel. Without that,
they go through `weight @ x.T`, which is up to twice as fast as the equal `x @ weight.T`. That library also uses AVX-512
only on Intel's processors. On others that have it, torch's oneDNN takes the rest, except the weights' gradient.
"""

import contextlib
import platform
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tidemill.model.cpu import kernels

_THIN_ROWS = range(2, 65)

Forward = Callable[[nn.Linear, Tensor], Tensor]
Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def speed_up_linear_layers(module: nn.Module, *, with_kernel: bool) -> None:
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    has_onednn = hasattr(torch.ops.mkldnn, "_linear_pointwise")
    forward: Forward = through_onednn if has_avx512 and has_onednn and not _is_intel() else through_blas
    if with_kernel:
        forward = partial(through_kernel, 32 if has_avx512 else 128, forward)
    for layer in module.modules():
        if type(layer) is nn.Linear:
            layer.forward = partial(forward, layer)  # type: ignore[method-assign]


def _is_intel() -> bool:
    with contextlib.suppress(OSError):
        return "GenuineIntel" in Path("/proc/cpuinfo").read_text()
    return "GenuineIntel" in platform.processor()


def through_kernel(max_rows: int, fallback: Forward, layer: nn.Linear, input: Tensor) -> Tensor:
    if torch.is_grad_enabled() or input.numel() > max_rows * layer.in_features:
        return fallback(layer, input)
    output, bias = kernels.thin_product(input, layer.weight), layer.bias
    return output if bias is None else output.add_(bias)


def through_blas(layer: nn.Linear, input: Tensor) -> Tensor:
    if torch.is_grad_enabled():
        return _Linear.apply(F.linear, input, layer.weight, layer.bias)
    if input.numel() // layer.in_features not in _THIN_ROWS:
        return F.linear(input, layer.weight, layer.bias)
    output = (layer.weight @ input.reshape(-1, layer.in_features).T).T.contiguous()
    if layer.bias is not None:
        output += layer.bias
    return output.view(*input.shape[:-1], -1)


def through_onednn(layer: nn.Linear, input: Tensor) -> Tensor:
    if torch.is_grad_enabled():
        return _Linear.apply(_onednn_product, input, layer.weight, layer.bias)
    return _onednn_product(input, layer.weight, layer.bias)


def _onednn_product(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if input.numel() // weight.shape[1] < _THIN_ROWS.start:
        return F.linear(input, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    """Unlike torch's, the weight's gradient is not a view, so a tied embedding's is added to it without a copy."""

    @staticmethod
    def forward(context: Any, product: Product, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(input, weight)
        context.product = product
        return product(input, weight, bias).detach()  # not a view either, so a model may change it in place

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (input, weight), needs = context.saved_tensors, context.needs_input_grad
        rows = gradient.reshape(-1, gradient.shape[-1])
        return (
            None,
            context.product(gradient, weight.T, None) if needs[1] else None,
            rows.T @ input.reshape(-1, input.shape[-1]) if needs[2] else None,
            rows.sum(0) if needs[3] else None,
        )
