"""Recognising the layers that a fused kernel can stand in for. Each model has its own classes, so they are probed."""

import copy
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class RMSNorm(NamedTuple):
    """A layer that scales its normalised input by `offset + layer.weight`."""

    layer: Any
    epsilon: float
    offset: float


def rms_norms(module: nn.Module) -> Iterator[RMSNorm]:
    for layer in module.modules():
        epsilon = getattr(layer, "variance_epsilon", getattr(layer, "eps", None))
        weight = getattr(layer, "weight", None)
        if not (
            type(layer).__name__.endswith("RMSNorm") and isinstance(weight, Tensor) and weight.ndim == 1 and epsilon
        ):
            continue
        # The layer's own weights may all be 1, so use others. The second row is so small that the epsilon shows.
        other = torch.arange(len(weight), device=weight.device).sin() + 2
        probe = torch.stack([other.cos() * other, other.cos() * epsilon**0.5])
        found = _output(layer, probe, _parameters={"weight": other})
        for offset in (0.0, 1.0):
            if _is_close(found, F.rms_norm(probe, other.shape, other + offset, epsilon)):
                yield RMSNorm(layer, epsilon, offset)


def swiglu_layers(module: nn.Module) -> Iterator[Any]:
    """Those that compute `down_proj(silu(gate_proj(x)) * up_proj(x))`."""
    stand_ins: dict[str, Any] = {"gate_proj": torch.neg, "up_proj": lambda x: x.roll(1), "down_proj": torch.asinh}
    for layer in module.modules():
        if stand_ins.keys() <= layer._modules.keys():
            probe = torch.linspace(-9, 9, 64).sinh()[None, None]  # large enough to meet any clamp
            found = _output(layer, probe, _modules=layer._modules | stand_ins)
            if _is_close(found, torch.asinh(F.silu(-probe) * probe.roll(1))):
                yield layer


@torch.no_grad()
def _output(layer: nn.Module, input: Tensor, **attributes: Any) -> Any:
    """Of a copy of the layer with those attributes. None unless it takes that input alone."""
    if len(inspect.signature(layer.forward).parameters) != 1:
        return None
    vars(twin := copy.copy(layer)).update(attributes)
    try:
        return type(layer).forward(twin, input)
    except Exception:  # any architecture may come here, and fail in its own way
        return None


def _is_close(found: Any, expected: Tensor) -> bool:
    return isinstance(found, Tensor) and found.shape == expected.shape and torch.allclose(found, expected, atol=1e-5)
