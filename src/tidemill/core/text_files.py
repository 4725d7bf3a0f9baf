"""Opening the text files that users write."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from tidemill.core.errors import InputError, nearest, quote


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open UTF-8, -16 or -32, with or without a byte-order mark, and with any line ends."""
    try:
        with reporting_read_errors(path):
            with path.open("rb") as raw:
                encoding = unicode_encoding(raw.read(4))
            with path.open(encoding=encoding) as text:
                yield text
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.") from None


def unicode_encoding(start: bytes) -> str:
    """UTF-16 or -32 if a file's first bytes show that, by a byte-order mark or by their zeros, and otherwise UTF-8."""
    return json.detect_encoding(start[:4])


@contextmanager
def reporting_read_errors(path: Path) -> Iterator[None]:
    """Turn an `OSError` into an `InputError` that says why the file can't be read."""
    try:
        yield
    except FileNotFoundError:
        raise InputError(no_such_file(path)) from None
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror}.") from None


def no_such_file(path: Path) -> str:
    neighbour = nearest(path.name, (entry.name for entry in path.parent.glob("*")))
    return f"{path}: no such file." + (f" Did you mean {quote(neighbour)}?" if neighbour else "")


def encodable(text: str) -> str:
    """Python's text can hold what UTF-8 can't, as from a file's name. Tokenizers and Parquet refuse that."""
    return text.encode(errors="replace").decode()
