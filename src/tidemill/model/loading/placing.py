"""Putting each weight, as it is read, into its final type, device and shard."""

import math
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tidemill.model.loading.architecture import text_model

CPU = torch.device("cpu")


class Shard(NamedTuple):
    """One of several ranks, each of which holds some rows of every weight, as FSDP divides them."""

    rank: int
    ranks: int

    def rows(self, weight: Tensor) -> slice:
        each = math.ceil(len(weight) / self.ranks)
        return slice(min(len(weight), self.rank * each), min(len(weight), (self.rank + 1) * each))


@dataclass
class Destination:
    """Where a model's weights go, and those that `place` has put beside the module."""

    device: torch.device = CPU
    dtype: torch.dtype = torch.float32
    is_frozen: bool = False
    """None of the model's own weights is trained, so none is needed in float32."""
    shard: Shard | None = None
    offloads: bool = False
    """What is put beside the module stays on the host."""
    beside: dict[Tensor, Tensor] = field(default_factory=dict)
    """By parameter: this rank's rows of a sharded matrix, or else the float32 values of a rounded, trained weight."""

    def place(self, module: Any, name: str, parameter: nn.Parameter) -> None:
        """A sharded matrix is left with its shape and type, but no values."""
        values, device = parameter.data, CPU if self.offloads else self.device
        is_trained = not self.is_frozen and values.is_floating_point() and name.startswith(tuple(text_model(module)))
        parameter.requires_grad_(is_trained)
        dtype = torch.float32 if is_trained and self.shard else dtype_of(module, name, values, self.dtype)
        if self.shard and values.ndim >= 2 and values.is_floating_point():
            self.beside[parameter] = values[self.shard.rows(values)].to(device, dtype, copy=True)
            parameter.data = placeholder(values, self.device, dtype)
            return
        if is_trained and dtype != torch.float32:
            self.beside[parameter] = values = values.to(device, torch.float32, copy=True).contiguous()
        # A copy, or a weight that is stored as it is needed would stay in its file.
        parameter.data = values.to(self.device, dtype, copy=True, memory_format=torch.contiguous_format)


def dtype_of(module: Any, name: str, weight: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Of this weight, in a model that computes in `dtype`. Some stay in float32, as in transformers."""
    if not weight.is_floating_point():
        return weight.dtype
    kept = module._keep_in_fp32_modules_strict or []
    return torch.float32 if any(re.search(pattern, name.replace(".base_layer", "")) for pattern in kept) else dtype


def placeholder(like: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.zeros((), device=device, dtype=dtype).expand(like.shape)
