"""Giving a device's memory to another process for a while."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage


class Offloaded:
    """Moves the tensors' values to the host. Their storages shrink in place, so every view of them stays valid."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._moved: list[tuple[UntypedStorage, UntypedStorage]] = []
        for tensor in tensors:
            if size := (storage := tensor.untyped_storage()).nbytes():
                self._moved.append((storage, torch.UntypedStorage(size).copy_(storage)))
                storage.resize_(0)

    def restore(self) -> None:
        while self._moved:
            storage, values = self._moved[-1]
            storage.resize_(values.nbytes())
            storage.copy_(values)
            self._moved.pop()
