"""A decode step's experts through our kernel. torch calls its BLAS library for each, which is slow for few rows."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tidemill.model.cpu import kernels

_THIN_ROWS = 64


@torch.no_grad()
def speed_up_experts(module: nn.Module, dtype: torch.dtype) -> str | None:
    """Returns why some keep their own forward pass, as a clause. The first of each class stands for the others."""
    reasons: dict[type, str | None] = {}
    for layer in (each for each in module.modules() if hasattr(each, "is_transposed")):
        if type(layer) not in reasons:
            reasons[type(layer)] = _why_unsuited(layer, dtype)
        if not reasons[type(layer)]:
            layer.forward = partial(_forward, layer)
    return next(filter(None, reasons.values()), None)


def _why_unsuited(layer: Any, dtype: torch.dtype) -> str | None:
    if layer.is_transposed or layer.has_bias:
        return "this model's experts have biases or transposed weights"
    return None if _agrees(layer, dtype) else "it gives other results than the model's own experts"


def _agrees(layer: Any, dtype: torch.dtype) -> bool:
    try:
        count, width, _ = layer.down_proj.shape
        inputs = torch.arange(2 * width).sin().view(2, width).to(dtype)
        arguments = inputs, torch.tensor([[0, count - 1], [count - 1, 0]]), torch.tensor([[0.3, 0.7]] * 2, dtype=dtype)
        found, expected = _through_kernel(layer, *arguments), type(layer).forward(layer, *arguments)
    except Exception:  # any architecture may come here, and fail in its own way
        return False
    return bool((found - expected).norm() < (1e-4 if dtype == torch.float32 else 0.03) * expected.norm())


def _forward(layer: Any, *args: Any, **kwargs: Any) -> Tensor:
    if kwargs or len(args) != 3 or torch.is_grad_enabled() or args[0].ndim != 2 or not 0 < len(args[0]) <= _THIN_ROWS:
        return type(layer).forward(layer, *args, **kwargs)
    return _through_kernel(layer, *args)


def _through_kernel(layer: Any, inputs: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """`inputs` and the result are [rows, width], and the others [rows, experts of a row]."""
    if layer.has_gate:
        inner = layer._apply_gate(_products(inputs, layer.gate_up_proj, chosen))
    else:
        inner = layer.act_fn(_products(inputs, layer.up_proj, chosen))
    outputs = _products(inner, layer.down_proj, chosen).view(*chosen.shape, -1)
    return (outputs * weights[..., None]).sum(1).to(inputs.dtype)


def _products(inputs: Tensor, weight: Tensor, chosen: Tensor) -> Tensor:
    """[pairs of a row and an expert, width]. There is an input for each row, or for each pair."""
    (rows, depth), (experts, width, _), pairs = inputs.shape, weight.shape, chosen.numel()
    assert weight.shape[2] == depth and rows in (chosen.shape[0], pairs)
    tensors = *kernels.contiguous(weight.dtype, inputs.to(weight.dtype), weight), chosen.long().contiguous()
    output = weight.new_zeros(pairs, width)
    kernels.call("expert_products", weight.dtype, output, *tensors, pairs, pairs // rows, experts, depth, width)
    return output
