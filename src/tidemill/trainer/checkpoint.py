"""Tensors on disk, as any number of ranks wrote them, for any other number to read.

Each rank writes a shard, and a tensor is its pieces in the shards' order, joined along the first dimension. A scalar is
the same in all of them.
"""

import json
import os
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from tidemill.trainer.shards import find_shards, shard_name

WEIGHTS, OPTIMIZER = "weights", "optimizer"
_PIECE_VALUES = 2**22

Checksums = dict[str, tuple[int, int]]
"""The length and the CRC-32 of each file, by its name."""


class ShardWriter:
    """Writes a rank's files on a thread, from the live tensors. Wait for `until_read` before any of them changes."""

    def __init__(self, folder: Path, files: Mapping[str, Mapping[str, Tensor]], rank: int, ranks: int) -> None:
        """`files` has the tensors by stem."""
        self._stream = None
        if any(each.is_cuda for tensors in files.values() for each in tensors.values()):
            self._stream = torch.cuda.Stream()  # so that its copies and the model's kernels don't wait for each other
            self._stream.wait_stream(torch.cuda.current_stream())
        self._folder, self._rank, self._ranks = folder, rank, ranks
        thread = ThreadPoolExecutor(1, "checkpoint")
        # Detached now, since a parameter's `data` may be swapped with the reference's.
        self._written = {
            stem: thread.submit(self._write, stem, {name: each.detach() for name, each in tensors.items()})
            for stem, tensors in files.items()
        }
        self.on_disk: Future[Checksums] = thread.submit(self._sync)
        """Only this has the error, if writing fails."""
        thread.shutdown(wait=False)

    def until_read(self, *stems: str) -> None:
        wait([self._written[stem] for stem in stems])

    def _write(self, stem: str, tensors: Mapping[str, Tensor]) -> Checksums:
        if self._stream:
            torch.cuda.set_stream(self._stream)  # for this thread alone
        return write_shard(self._folder, stem, tensors, self._rank, self._ranks)

    def _sync(self) -> Checksums:
        """Here, since on a shared file system no other node can do it for this one."""
        checksums = {name: its for each in self._written.values() for name, its in each.result().items()}
        for name in checksums:
            with (self._folder / name).open("rb") as file:
                os.fsync(file.fileno())
        return checksums


def write_shard(folder: Path, stem: str, tensors: Mapping[str, Tensor], rank: int, ranks: int) -> Checksums:
    """Of float32 tensors, a piece at a time: safetensors' own writer would first bring them all to the host."""
    with (folder / (name := shard_name(stem, rank, ranks))).open("wb") as file:
        file.write(header := safetensors_header(tensors, "F32"))
        crc32, released = zlib.crc32(header), 0
        for each in tensors.values():
            assert each.dtype == torch.float32
            for piece in each.detach().reshape(-1).split(_PIECE_VALUES):
                file.write(values := piece.cpu().numpy().data)
                crc32 = zlib.crc32(values, crc32)
            # The disk starts on it at once, and the page cache's memory is used again.
            if hasattr(os, "posix_fadvise") and file.tell() - released > _PIECE_VALUES:
                os.posix_fadvise(file.fileno(), 0, released := file.tell(), os.POSIX_FADV_DONTNEED)
        return {name: (file.tell(), crc32)}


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
    with ExitStack() as stack:
        yield ShardReader([stack.enter_context(safe_open(shard, "pt")) for shard in find_shards(folder, stem)])
