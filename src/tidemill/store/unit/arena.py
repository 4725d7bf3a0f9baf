"""A unit's memory and its allocator. The memory is one anonymous file, which clients on the same host also map.

The file disappears with the last process that has it open, however that process ends. Freed pages are kept, up to the
unit's share of the capacity, since faulting in new ones costs several times as much as copying into them.
"""

import mmap
import os
import sys
import tempfile
from bisect import bisect_left, insort

from tidemill.store.protocol.shared_memory import SharedFile

_ALIGNMENT = 64
_PAGE = mmap.PAGESIZE
_FIRST_BYTES = 2**20


class Arena:
    def __init__(self, kept_bytes: int) -> None:
        self._kept_bytes = kept_bytes
        self._free_list = FreeList()
        descriptor = _anonymous_file()
        os.ftruncate(descriptor, _FIRST_BYTES)
        self.file = SharedFile(descriptor)
        self.memory = self.file.view(0)

    def allocate(self, size: int) -> int:
        start = self._free_list.allocate(size)
        if self._free_list.end > len(self.memory):
            try:
                os.ftruncate(self.file.descriptor, 2 ** self._free_list.end.bit_length())
                self.memory = self.file.view(self._free_list.end)
            except (OSError, OverflowError):
                self._free_list.free(start, size)
                raise
        return start

    def free(self, start: int, size: int) -> None:
        low, high = self._free_list.free(start, size)
        if high > self._kept_bytes:
            high += _PAGE * (self._free_list.end == low)
            self.file.release(
                max(low, start - _PAGE + 1, self._kept_bytes), min(high, start + _aligned(size) + _PAGE - 1)
            )

    def retire(self, start: int, size: int) -> None:
        """Free the pages, and never reuse their addresses: the writer of an aborted put may only be suspended."""
        self.file.release(start, start + size)
        if start < self._kept_bytes:
            self._kept_bytes += size


class FreeList:
    """The free ranges of an unbounded address space. Adjacent ranges are merged. No I/O."""

    def __init__(self) -> None:
        self.end = 0
        """Everything from here on is free."""
        self._stop_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        self._by_size: list[tuple[int, int]] = []

    def allocate(self, size: int) -> int:
        """Returns the start of `size` bytes, taken from the smallest free range that fits."""
        size = _aligned(size)
        if (position := bisect_left(self._by_size, (size, 0))) == len(self._by_size):
            self.end += size
            return self.end - size
        start = self._by_size[position][1]
        if (stop := self._remove(start)) > start + size:
            self._add(start + size, stop)
        return start

    def free(self, start: int, size: int) -> tuple[int, int]:
        """Returns the merged free range that now contains these bytes."""
        stop = start + _aligned(size)
        if start in self._start_of:
            self._remove(start := self._start_of[start])
        if stop in self._stop_of:
            stop = self._remove(stop)
        if stop == self.end:
            self.end = start
        else:
            self._add(start, stop)
        return start, stop

    def _add(self, start: int, stop: int) -> None:
        self._stop_of[start], self._start_of[stop] = stop, start
        insort(self._by_size, (stop - start, start))

    def _remove(self, start: int) -> int:
        stop = self._stop_of.pop(start)
        del self._start_of[stop], self._by_size[bisect_left(self._by_size, (stop - start, start))]
        return stop


def _aligned(size: int) -> int:
    return max(1, -(-size // _ALIGNMENT)) * _ALIGNMENT


def _anonymous_file() -> int:
    if sys.platform == "linux":
        return os.memfd_create("tidemill-store")  # not limited by the size of /dev/shm
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
