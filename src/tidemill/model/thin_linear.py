"""Linear layers that suit decoding on a CPU, where an input has only a few rows.

For so few rows, the BLAS library computes `weight @ x.T` up to twice as fast as the equal `x @ weight.T`.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_THIN_ROWS = range(2, 65)


def speed_up_thin_inputs(module: nn.Module) -> None:
    for layer in module.modules():
        if type(layer) is nn.Linear:
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


def _forward(layer: nn.Linear, input: Tensor) -> Tensor:
    if torch.is_grad_enabled() or input.numel() // layer.in_features not in _THIN_ROWS:
        return F.linear(input, layer.weight, layer.bias)
    output = (layer.weight @ input.reshape(-1, layer.in_features).T).T.contiguous()
    if layer.bias is not None:
        output += layer.bias
    return output.view(*input.shape[:-1], -1)
