"""The peak resident memory of a process and all its descendants. Linux only, and only the standard library.

The kernel keeps each process's peak, so a look twice a second misses no spike. The total is the sum of those peaks, as
if they all came at once, with each page of a library, a mapped file or shared memory counted once. Unlike the
proportional set size, it doesn't fall when an unrelated process, such as the benchmark's own, maps the same libraries.

A look reads only counters. Page tables are read only when a process's shared pages have changed, which is at start-up.
"""

import contextlib
import mmap
import os
import re
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

_INTERVAL_S = 0.5
_NOTABLE_BYTES = 8_000_000
# By the top byte of its entry in /proc/PID/pagemap: 1 for a page that is present, and a file's or shared.
_IS_SHARED = bytes(top & 0xA0 == 0xA0 for top in range(256))


@dataclass
class _SharedPages:
    size: int = 0
    """In bytes, by the process's counters when they were read."""
    by_file: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    """Bit 8n is set if the file's page n is resident."""


class PeakMemory:
    """Watches a process from a thread, until the `with` block ends."""

    def __init__(self, pid: int) -> None:
        self._members = {pid: _SharedPages()}
        self._seen: set[int] = set()
        self._total = self._largest = self._shared = 0
        self._ended, self._thread = threading.Event(), threading.Thread(target=self._watch)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()

    @property
    def figures(self) -> dict[str, float]:
        """In GB of 10⁹ bytes: all the processes together, and the largest alone, which is the one with the model."""
        return {"peak_gb": self._total / 1e9, "model_peak_gb": self._largest / 1e9}

    def look(self) -> None:
        self._measure()
        # Only afterwards: between its fork and its exec, a new process shows all its parent's memory as its own.
        self._find_members()

    def _watch(self) -> None:
        while not self._ended.wait(_INTERVAL_S):
            self.look()

    def _find_members(self) -> None:
        living, parents = {int(each.name) for each in Path("/proc").iterdir() if each.name.isdigit()}, {}
        for pid in living - self._seen - self._members.keys():
            with contextlib.suppress(OSError):
                parents[pid] = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
        while children := [pid for pid in parents.keys() - self._members.keys() if parents[pid] in self._members]:
            self._members |= {pid: _SharedPages() for pid in children}
        self._seen = living

    def _measure(self) -> None:
        private, has_changed = 0, False
        for pid, known in list(self._members.items()):
            try:
                peak, shared = _counters(pid)
                if abs(shared - known.size) > _NOTABLE_BYTES:
                    self._members[pid], has_changed = _SharedPages(shared, _shared_pages(pid)), True
            except (FileNotFoundError, ProcessLookupError):
                del self._members[pid]
                has_changed = True
                continue
            private += peak - self._members[pid].size
            self._largest = max(self._largest, peak)
        if has_changed:
            union: dict[str, int] = defaultdict(int)
            for each in self._members.values():
                for file, pages in each.by_file.items():
                    union[file] |= pages
            self._shared = mmap.PAGESIZE * sum(pages.bit_count() for pages in union.values())
        self._total = max(self._total, self._largest, private + self._shared)


def _counters(pid: int) -> tuple[int, int]:
    """In bytes: the most that has been resident, and what is resident now of files and shared memory."""
    sizes = re.findall(rb"(?:VmHWM|RssFile|RssShmem):\s+(\d+)", Path(f"/proc/{pid}/status").read_bytes())
    if not sizes:  # it has ended, and its parent has not yet asked how
        raise ProcessLookupError
    peak, files, shared_memory = (1024 * int(size) for size in sizes)
    return peak, files + shared_memory


def _shared_pages(pid: int) -> dict[str, int]:
    by_file: dict[str, int] = defaultdict(int)
    with Path(f"/proc/{pid}/pagemap").open("rb", buffering=0) as table:
        for line in Path(f"/proc/{pid}/maps").read_text(errors="replace").splitlines():
            addresses, _, offset, device, inode = line.split()[:5]
            if inode != "0":
                first, end = (int(address, 16) // mmap.PAGESIZE for address in addresses.split("-"))
                entries = os.pread(table.fileno(), 8 * (end - first), 8 * first)
                pages = int.from_bytes(entries[7::8].translate(_IS_SHARED), "little")
                by_file[f"{device} {inode}"] |= pages << 8 * (int(offset, 16) // mmap.PAGESIZE)
    return by_file
