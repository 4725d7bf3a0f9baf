"""Writing files and folders so that a crash leaves each either complete or absent."""

import json
import math
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

_PARTIAL = ".partial-"


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields where to write the file or folder that will become `path`, if the block succeeds."""
    partial = scratch_in(path.parent)
    try:
        yield partial
        settle(partial)
        remove_folder(path)
        partial.replace(path)
        _sync(path.parent)
    finally:
        _remove(partial)


def settle(written: Path) -> None:
    """Wait until the file or the folder is on the disk, and readable as any other."""
    for weights in written.rglob("*.safetensors"):  # which their writer leaves readable by the owner alone
        with suppress(OSError):  # some file systems have no modes
            weights.chmod(written.stat().st_mode & 0o666)
    for each in [*written.rglob("*"), written]:
        _sync(each)


def remove_folder(path: Path) -> None:
    """It is renamed first, so that a half-removed folder is never found under its name."""
    if path.is_dir():
        _remove(path.rename(scratch_in(path.parent)))


def scratch_in(folder: Path) -> Path:
    """A new temporary path, which `remove_partials` cleans up after a crash."""
    return folder / f"{_PARTIAL}{uuid.uuid4().hex}"


def is_partial(path: Path) -> bool:
    return path.name.startswith(_PARTIAL)


def remove_partials(folder: Path) -> None:
    for path in filter(is_partial, folder.iterdir()):
        _remove(path)


def write_json(path: Path, value: Any) -> None:
    with atomic_write(path) as partial:
        partial.write_text(json.dumps(value, indent=2) + "\n")


class JsonLines:
    """A JSON Lines file that only grows, except when it is truncated to a length that it once had."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def append(self, records: Iterable[Mapping[str, Any]]) -> None:
        with self.path.open("a") as file:
            for record in records:
                # JSON has no NaN.
                finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
                file.write(json.dumps(finite) + "\n")

    def read(self) -> list[dict[str, Any]]:
        """The sound records. After a crash, those that no checkpoint covers may be cut short or have holes."""
        return [record for _, record in _parsed(self.path.read_bytes() if self.path.exists() else b"")]

    def truncate(self, size: int) -> None:
        with self.path.open("a") as file:
            file.truncate(size)

    def sync(self) -> None:
        _sync(self.path)


def sound_lines(text: bytes) -> bytes:
    return b"".join(line + b"\n" for line, _ in _parsed(text))


def _parsed(text: bytes) -> Iterator[tuple[bytes, dict[str, Any]]]:
    for line in text.split(b"\n")[:-1]:
        with suppress(ValueError):
            if isinstance(record := json.loads(line.decode()), dict):
                yield line, record


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
