"""Tensors on disk, as any number of ranks wrote them, for any other number to read.

One rank writes `STEM.safetensors`. Several write `STEM-00001-of-00002.safetensors` and so on, and a tensor is then its
pieces in the files' order, joined along the first dimension. A scalar is the same in all of them.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

WEIGHTS, OPTIMIZER = "weights", "optimizer"


def write_shard(folder: Path, stem: str, tensors: Mapping[str, Tensor], rank: int, ranks: int) -> None:
    """Of float32 tensors, one at a time: safetensors' own writer would first bring them all to the host."""
    with (folder / _name(stem, rank, ranks)).open("wb") as file:
        file.write(safetensors_header(tensors, "F32"))
        for each in tensors.values():
            assert each.dtype == torch.float32
            file.write(each.detach().cpu().reshape(-1).numpy().data)
            if hasattr(os, "posix_fadvise"):  # the disk starts on it at once, and the page cache's memory is used again
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def safetensors_header(tensors: Mapping[str, Tensor], dtype: str) -> bytes:
    """What comes before the values of these tensors, in this order. `dtype` is safetensors' name for theirs."""
    ends = [0, *accumulate(each.nbytes for each in tensors.values())]
    entries = {
        name: {"dtype": dtype, "shape": list(each.shape), "data_offsets": ends[index : index + 2]}
        for index, (name, each) in enumerate(tensors.items())
    }
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header


class ShardReader:
    def __init__(self, files: list[Any]) -> None:
        self._files = files

    def names(self) -> list[str]:
        return self._files[0].offset_keys()

    def is_scalar(self, name: str) -> bool:
        return not self._files[0].get_slice(name).get_shape()

    @torch.no_grad()
    def read(self, name: str, into: Tensor, first_row: int = 0) -> Tensor:
        """Fill a tensor with the rows from that one on. No more than those is read."""
        if not into.ndim:
            return into.copy_(self._files[0].get_tensor(name))
        start = -first_row  # of each file's piece, among the rows that are wanted
        for file in self._files:
            piece = file.get_slice(name)
            rows = piece.get_shape()[0]
            if (low := max(0, start)) < (high := min(len(into), start + rows)):
                into[low:high].copy_(piece[low - start : high - start])
            start += rows
        if start < len(into):
            raise RuntimeError(f"{name} has {start + first_row} rows, and the model more")
        return into


@contextmanager
def opened(folder: Path, stem: str) -> Iterator[ShardReader]:
    counts = [path.stem.rpartition("-")[2] for path in folder.glob(f"{stem}-*-of-*.safetensors")]
    ranks = max((int(count) for count in counts if count.isdecimal()), default=1)
    with ExitStack() as stack:
        yield ShardReader(
            [stack.enter_context(safe_open(folder / _name(stem, rank, ranks), "pt")) for rank in range(ranks)]
        )


def _name(stem: str, rank: int, ranks: int) -> str:
    return f"{stem}.safetensors" if ranks == 1 else f"{stem}-{rank + 1:05d}-of-{ranks:05d}.safetensors"
