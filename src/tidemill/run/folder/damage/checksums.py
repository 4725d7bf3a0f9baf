"""`checksums.json`: the length and the CRC-32 of each file of a checkpoint or a model, as it was written.

CRC-32 is against accidents only. zlib computes it at the speed of a disk, and lets other threads run meanwhile.
"""

import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from safetensors import SafetensorError

from tidemill.core.errors import InputError
from tidemill.run.folder import durable

FILE = "checksums.json"
_PIECE_BYTES = 2**22
_READERS = 16


class Damaged(InputError):
    """Its message has no mend yet, since that depends on what the file was read for."""

    def __init__(self, file: Path, how: str) -> None:
        super().__init__(f"{file} is damaged: {how}.")
        self.file = file


class Checksum(NamedTuple):
    bytes: int = 0
    crc32: int = 0

    def extended(self, file: Path, length: int) -> "Checksum":
        """From that of the file's first bytes to that of its first `length`, or of as many as it has."""
        done, crc32 = self
        if done < length:
            with file.open("rb") as stream:
                stream.seek(done)
                while piece := stream.read(min(_PIECE_BYTES, length - done)):
                    done, crc32 = done + len(piece), zlib.crc32(piece, crc32)
        return Checksum(done, crc32)

    def verify_length(self, file: Path) -> None:
        with reading(file):
            if (length := file.stat().st_size) != self.bytes:
                raise Damaged(file, f"it has {length:,} bytes, and had {self.bytes:,}")

    def verify(self, file: Path) -> None:
        """The file may have grown since."""
        with reading(file):
            if (found := Checksum().extended(file, self.bytes)).bytes < self.bytes:
                raise Damaged(file, f"it has {found.bytes:,} bytes, and had {self.bytes:,}")
            if found != self:
                raise Damaged(file, "it is not as it was written, by its checksum")


@dataclass
class Checksums:
    files: dict[str, Checksum] = field(default_factory=dict)
    """By their paths within the folder."""
    records: dict[str, Checksum] = field(default_factory=dict)
    """Of as much of the run's ledger and metrics as a checkpoint covers."""

    @classmethod
    def compute(cls, folder: Path, known: Mapping[str, tuple[int, int]] | None = None) -> Self:
        """The files whose checksums are `known` are not read."""
        files = {name: Checksum(*each) for name, each in (known or {}).items()}
        for file in sorted(filter(Path.is_file, folder.rglob("*"))):
            if (name := file.relative_to(folder).as_posix()) not in files:
                files[name] = Checksum().extended(file, file.stat().st_size)
        return cls(files)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Earlier releases wrote none."""
        if not (file := folder / FILE).exists():
            return cls()
        with reading(file):
            stored = json.loads(file.read_bytes())
            parts = (stored[key].items() for key in ("files", "records"))
            return cls(*({name: Checksum(int(its["bytes"]), int(its["crc32"])) for name, its in p} for p in parts))

    def write(self, folder: Path) -> None:
        parts = {key: {name: each._asdict() for name, each in part.items()} for key, part in vars(self).items()}
        durable.write_json(folder / FILE, parts)

    def verify_contents(self, folder: Path, names: Iterable[str]) -> None:
        with ThreadPoolExecutor(_READERS) as readers:
            list(readers.map(lambda name: self.files[name].verify(folder / name), names))


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """For a block that reads and parses the file."""
    try:
        yield
    except PermissionError as error:  # which is no cause to give up a checkpoint
        raise InputError(f"{file} can't be read: {error.strerror}. Mend its permissions.") from None
    except FileNotFoundError:
        raise Damaged(file, "it is missing") from None
    except OSError as error:
        raise Damaged(file, f"it can't be read ({error.strerror or error})") from None
    except (ValueError, LookupError, TypeError, AttributeError, SafetensorError):
        raise Damaged(file, "it can't be parsed") from None
