"""A pool of buffers for the columns that a client reads. Faulting in new pages costs several times the copy.

A buffer returns to the pool only when nothing refers to it. While it is idle, the system may reclaim its pages.
"""

import contextlib
import mmap
import weakref
from collections import deque

import numpy as np

from tidemill.store.protocol.wire import Buffer

_SMALLEST_BYTES = 2**20
_IDLE_BUFFERS = 16


class BufferPool:
    def __init__(self) -> None:
        self._idle: deque[mmap.mmap] = deque(maxlen=_IDLE_BUFFERS)

    def take(self, size: int) -> Buffer:
        if size < _SMALLEST_BYTES:
            return np.empty(size, np.uint8)
        # Pages that are never touched cost nothing, so all sizes up to a power of two can use the same buffer.
        mapping = self._find(length := 2 ** (size - 1).bit_length()) or _new_mapping(length)
        buffer = np.frombuffer(mapping, np.uint8, size)
        weakref.finalize(buffer, _recycle, weakref.ref(self._idle), mapping).atexit = False
        return buffer

    def clear(self) -> None:
        self._idle = deque(maxlen=_IDLE_BUFFERS)

    def _find(self, length: int) -> mmap.mmap | None:
        for mapping in reversed(self._idle.copy()):
            if len(mapping) == length:
                with contextlib.suppress(ValueError):  # another thread was quicker
                    self._idle.remove(mapping)
                    return mapping
        return None


def _new_mapping(length: int) -> mmap.mmap:
    mapping = mmap.mmap(-1, length, mmap.MAP_PRIVATE)
    _advise(mapping, "MADV_HUGEPAGE")
    return mapping


def _recycle(idle: "weakref.ref[deque[mmap.mmap]]", mapping: mmap.mmap) -> None:
    if (buffers := idle()) is not None:
        _advise(mapping, "MADV_FREE")
        buffers.append(mapping)


def _advise(mapping: mmap.mmap, advice: str) -> None:
    with contextlib.suppress(AttributeError, OSError):  # not every system has this advice
        mapping.madvise(getattr(mmap, advice))
