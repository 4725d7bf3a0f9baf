"""The journal's file. Every method blocks, and all belong to one thread.

Records are only appended, or else the whole file is replaced at once. So a crash can tear no record but the last.
"""

import contextlib
import mmap
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from tidemill.run.folder import durable
from tidemill.run.journal import framing, records
from tidemill.run.journal.records import Record


class JournalFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._offsets: dict[str, int] = {}  # by record
        self._appending: BinaryIO | None = None

    def scan(self) -> tuple[list[Record], int]:
        """Its whole records, and how many of its bytes are in none."""
        found = []
        with self._contents() as data:
            unread = len(data)
            for offset, frame in framing.scan(data):
                found.append(record := records.decode(frame.head))
                self._offsets[record.id], unread = offset, unread - frame.size
        return found, unread

    def append(self, record: Record, body: Sequence[memoryview]) -> None:
        if not self._appending:
            if not self._path.exists():
                with durable.atomic_write(self._path) as partial:
                    partial.touch()
            self._appending = self._path.open("ab")
        self._offsets[record.id] = self._appending.seek(0, os.SEEK_END)
        self._appending.writelines(framing.encode(records.encode(record), body))
        self._appending.flush()

    def sync(self) -> None:
        if self._appending:
            os.fsync(self._appending.fileno())

    def body(self, record: Record) -> bytes | None:
        """None if the record has been damaged since it was written."""
        with self._contents() as data:
            frame = self._frame(data, record)
        return frame.body if frame else None

    def keep_only(self, kept: Sequence[Record]) -> None:
        """With none, the file is removed."""
        self.close()
        offsets = {}
        if kept:
            with durable.atomic_write(self._path) as partial, partial.open("wb") as new, self._contents() as data:
                for record in kept:
                    if frame := self._frame(data, record):
                        offsets[record.id], start = new.tell(), self._offsets[record.id]
                        new.write(data[start : start + frame.size])
        else:
            self._path.unlink(missing_ok=True)
        self._offsets = offsets

    def close(self) -> None:
        file, self._appending = self._appending, None
        if file:
            file.close()

    def _frame(self, data: bytes | mmap.mmap, record: Record) -> framing.Frame | None:
        frame = framing.decode(data, self._offsets.get(record.id, len(data)))
        return frame if frame and records.decode(frame.head).id == record.id else None

    @contextlib.contextmanager
    def _contents(self) -> Iterator[bytes | mmap.mmap]:
        if not (self._path.exists() and self._path.stat().st_size):  # which can't be mapped
            yield b""
            return
        with self._path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield data
