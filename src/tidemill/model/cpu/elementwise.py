"""RMS normalisation, the rotary embedding and SwiGLU through our kernels, with their gradients."""

from typing import Any

import torch
from torch import Tensor

from tidemill.model.cpu import kernels


def rms_norm(input: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    return (_Norm.apply if torch.is_grad_enabled() else kernels.rms_norm)(input, weight, epsilon, offset)


def rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _Rotary.apply(states, cos, sin)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return (_SwiGLU.apply if torch.is_grad_enabled() else kernels.swiglu)(gate, up)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
        context.save_for_backward(input, weight)
        context.constants = epsilon, offset
        return kernels.rms_norm(input, weight, epsilon, offset)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        return *kernels.rms_norm_backward(gradient, *context.saved_tensors, *context.constants), None, None


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        context.save_for_backward(cos, sin)
        return kernels.rotate(states, cos, sin, 1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = context.saved_tensors
        return kernels.rotate(gradient, cos, sin, -1), None, None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gate: Tensor, up: Tensor) -> Tensor:
        context.save_for_backward(gate, up)
        return kernels.swiglu(gate, up)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return kernels.swiglu_backward(gradient, *context.saved_tensors)
