"""RMS normalisation through our kernel. Each model has its own class for it, so a layer is probed first."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tidemill.model.cpu import kernels


@torch.no_grad()
def speed_up_norms(module: nn.Module) -> None:
    for layer in module.modules():
        epsilon, weight = getattr(layer, "variance_epsilon", None), getattr(layer, "weight", None)
        if not (type(layer).__name__.endswith("RMSNorm") and isinstance(weight, Tensor) and epsilon):
            continue
        if weight.ndim != 1 or len(inspect.signature(layer.forward).parameters) != 1:
            continue
        # The layer's own weights may all be 1, so use others. The second row is so small that the epsilon shows.
        other = torch.arange(len(weight)).sin() + 2
        probe = torch.stack([other.cos(), other.cos() * epsilon**0.5])
        expected = torch.func.functional_call(layer, {"weight": other}, probe)
        if torch.allclose(kernels.rms_norm(probe, other, epsilon), expected, atol=1e-5):
            layer.forward = partial(_forward, layer, epsilon)


def _forward(layer: Any, epsilon: float, hidden_states: Tensor) -> Tensor:
    normalise = _Norm.apply if torch.is_grad_enabled() else kernels.rms_norm
    return normalise(hidden_states, layer.weight, epsilon)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        context.save_for_backward(input, weight)
        context.epsilon = epsilon
        return kernels.rms_norm(input, weight, epsilon)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        input, weight = context.saved_tensors
        return *kernels.rms_norm_backward(gradient, input, weight, context.epsilon), None
