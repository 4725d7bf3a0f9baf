"""Keeps a summary of a run's metrics or ledger up to date, by reading only the lines that have been appended."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import msgspec

_CHUNK_BYTES = 2**22
_TAIL_BYTES = 4096


class Summary(Protocol):
    def add(self, record: dict[str, Any]) -> None: ...


S = TypeVar("S", bound=Summary)


class JournalFollower(Generic[S]):
    """Follows a journal like `tail -f`, and skips damaged lines. If a resume truncates it, the summary is rebuilt."""

    def __init__(self, path: Path, new_summary: Callable[[], S]) -> None:
        self._path, self._new_summary = path, new_summary
        self._reset()

    def _reset(self) -> None:
        self._summary, self._offset = self._new_summary(), 0
        self._tail = b""  # the last bytes read, which are gone from the file if it has been truncated

    def summary(self) -> S:
        for line in self._new_lines():
            try:
                self._summary.add(_decoded(line))
            except (ValueError, LookupError, TypeError, RecursionError):
                continue
        return self._summary

    def _new_lines(self) -> Iterator[bytes]:
        if not self._path.is_file():
            self._reset()
            return
        with self._path.open("rb") as file:
            file.seek(self._offset - len(self._tail))
            if file.read(len(self._tail)) != self._tail:
                self._reset()
                file.seek(0)
            while lines := file.readlines(_CHUNK_BYTES):
                whole = lines if lines[-1].endswith(b"\n") else lines[:-1]
                added = b"".join(whole)
                self._offset, self._tail = self._offset + len(added), (self._tail + added)[-_TAIL_BYTES:]
                yield from whole
                if whole is not lines:  # the last line is still being written
                    return


def _decoded(line: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(line, type=dict[str, Any])
    except msgspec.DecodeError:  # it is the faster, but refuses a lone surrogate, which an error's text may have
        return msgspec.convert(json.loads(line), dict[str, Any])
