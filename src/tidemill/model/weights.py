"""A model's weights in buckets of bounded size, to copy them to a model of the same shape in another process."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

BUCKET_BYTES = 64 * 2**20


class WeightSlice(NamedTuple):
    """A slice of one flattened weight. It is an array, which Ray puts into shared memory with one copy."""

    name: str
    start: int
    dtype: torch.dtype
    data: NDArray[np.uint8]


class Buckets:
    """`gather` gives a weight's values, which may have to be gathered from other ranks."""

    def __init__(
        self,
        module: nn.Module,
        bucket_bytes: int = BUCKET_BYTES,
        *,
        trained_only: bool = False,
        gather: Callable[[Tensor], Tensor] = Tensor.detach,
    ) -> None:
        self._weights = dict(_distinct(module))
        self._gather = gather
        self._last: dict[str, Tensor] = {}  # a large weight spans several buckets
        self._buckets: list[list[tuple[str, int, int]]] = [[]]
        free = bucket_bytes
        for name, tensor in self._weights.items():
            if trained_only and not tensor.requires_grad:
                continue
            start = 0
            while start < tensor.numel():
                if free < tensor.element_size():
                    self._buckets.append([])
                    free = bucket_bytes
                stop = min(tensor.numel(), start + free // tensor.element_size())
                self._buckets[-1].append((name, start, stop))
                free, start = free - (stop - start) * tensor.element_size(), stop

    def __len__(self) -> int:
        return len(self._buckets)

    def read(self, index: int) -> list[WeightSlice]:
        """On the CPU, these are views of the weights themselves."""
        slices = []
        for name, start, stop in self._buckets[index]:
            if name not in self._last:
                self._last = {name: self._gather(self._weights[name]).reshape(-1)}
            values = self._last[name][start:stop].cpu()
            slices.append(WeightSlice(name, start, values.dtype, values.view(torch.uint8).numpy()))
        return slices


@torch.no_grad()
def write_bucket(module: nn.Module, bucket: list[WeightSlice]) -> None:
    """The module may be of another type, and on another device."""
    state: dict[str, Any] = dict(_distinct(module))
    for name in {each.name for each in bucket} - set(state):
        # The config ties this weight to another, but the sender has two.
        owner, _, own = name.rpartition(".")
        state[name] = nn.Parameter(module.get_parameter(name).clone())
        module.get_submodule(owner).register_parameter(own, state[name])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # it is only read
        for name, start, dtype, data in bucket:
            values = torch.from_numpy(data).view(dtype)
            state[name].view(-1)[start : start + len(values)].copy_(values)


def _distinct(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Tied weights come once."""
    seen = set()
    for name, tensor in module.state_dict(keep_vars=True).items():
        if id(tensor) not in seen:
            seen.add(id(tensor))
            yield name, tensor
