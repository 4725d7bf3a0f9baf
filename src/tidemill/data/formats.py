"""Reads a task file's raw rows, whatever its format, compression and encoding. Only Arrow formats import pyarrow."""

import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import charset_normalizer

from tidemill.core.errors import InputError, first_line, quote
from tidemill.core.text_files import reporting_read_errors, unicode_encoding
from tidemill.data.config import MemoryRows, is_hub_dataset
from tidemill.data.json_rows import json_rows
from tidemill.data.limits import Row, RowError
from tidemill.data.memory_rows import rows_of
from tidemill.data.table_rows import table_rows

_EXPORT_HINT = "Save it as CSV, JSON Lines or Parquet."
_UNSUPPORTED = {
    b"PK\x03\x04": f"a spreadsheet or a zip archive. {_EXPORT_HINT}",
    b"\xd0\xcf\x11\xe0": f"a spreadsheet. {_EXPORT_HINT}",
    b"ARROW1": f"an Arrow file. {_EXPORT_HINT}",
    b"\xff\xff\xff\xff": "an Arrow file. If it belongs to a dataset, name its folder.",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip.",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip.",
    b"BZh9": "compressed with bzip2. Unpack it, or use gzip.",
    b"version https://git-lfs": "a pointer of Git LFS. Fetch the file itself, with git lfs pull.",
    b"<!DOCTYPE": "a web page. Download the raw file.",
    b"{\\rtf": "rich text. Save it as plain text.",
}
_TABLE_SUFFIXES, _JSON_SUFFIXES = {".csv", ".tsv"}, {".json", ".jsonl", ".ndjson"}


@dataclass
class RawRows:
    rows: list[Row]
    lines: list[int] = field(default_factory=list)
    """Each row's line number. Empty if the format has no lines, or if rows share a line."""
    is_table: bool = False
    warnings: list[str] = field(default_factory=list)


def read_rows(
    path: Path | MemoryRows, encoding: str | None, is_known: Callable[[str], bool], *, as_written: bool = True
) -> RawRows:
    """`is_known` says whether a name is one of the expected columns, by which a table's header is found.

    Without `as_written`, values are what the libraries make of them. Stored runs may know their files by those.
    """
    try:
        if isinstance(path, MemoryRows):
            return RawRows(rows_of(path))
        if is_hub_dataset(path) or path.is_dir():
            from tidemill.data.arrow_rows import dataset_rows, text_files

            if as_written and path.is_dir() and (files := text_files(path)):
                return _joined([read_rows(file, encoding, is_known) for file in files])
            rows, warnings = dataset_rows(path, as_written=as_written)
            return RawRows(rows, warnings=warnings)
        with _open_decompressed(path) as stream:
            start = stream.read(32)
            stream.seek(0)
            if start.startswith(b"PAR1"):
                from tidemill.data.arrow_rows import parquet_rows

                return RawRows(list(parquet_rows(path, stream, as_written=as_written)))
        for magic, description in _UNSUPPORTED.items():
            if start.startswith(magic):
                raise InputError(f"{path} is {description}")
        parse = partial(_parse_text, path, is_known=is_known, as_written=as_written)
        return _read_text(path, unicode_encoding(start), encoding, parse)
    except RowError as error:
        raise InputError(f"{path}, {error}") from None


def _joined(files: list[RawRows]) -> RawRows:
    """As in any dataset, every row has every column."""
    rows = [row for file in files for row in file.rows]
    nulls = dict.fromkeys(name for row in rows for name in row)
    warnings = [warning for file in files for warning in file.warnings]
    return RawRows([nulls | row for row in rows], is_table=files[0].is_table, warnings=warnings)


def _read_text(path: Path, unicode: str, configured: str | None, parse: Callable[[str], RawRows]) -> RawRows:
    """Read the file as Unicode, or else in the configured encoding, or else as Windows-1252 with a warning.

    charset-normalizer only confirms Windows-1252. Left to choose, it misreads short files: "£5 or €6" comes out as
    cp437, or if the choice is narrowed, its valid UTF-8 comes out as Windows-1252.
    """
    with suppress(UnicodeError):
        return parse(unicode)
    if unicode != "utf-8":
        raise InputError(f"{path} starts as {unicode} text, and doesn't stay so. Save it again as UTF-8.")
    if configured:
        try:
            return parse(configured)
        except (LookupError, UnicodeError) as error:
            raise InputError(f"{path} can't be read with data.encoding = {quote(configured)}: {error}.") from None
    hint = 'save it as UTF-8, or name its encoding, as in data.encoding = "cp1250".'
    with _open_decompressed(path) as stream:
        if not all(map(_looks_like_cp1252, iter(partial(stream.read, 2**20), b""))):
            raise InputError(f"{path} is not UTF-8 text, and its encoding can't be told: {hint}")
    rows = parse("cp1252")
    rows.warnings.append(f"{path} is not UTF-8, and is read as Windows-1252. If its accents come out wrong, {hint}")
    return rows


def _looks_like_cp1252(text: bytes) -> bool:
    is_partly_utf8 = not text.decode(errors="ignore").isascii()
    return text.isascii() or (not is_partly_utf8 and bool(charset_normalizer.from_bytes(text, cp_isolation=["cp1252"])))


def _parse_text(path: Path, encoding: str, *, is_known: Callable[[str], bool], as_written: bool) -> RawRows:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    with _open_decompressed(path) as stream, io.TextIOWrapper(stream, encoding) as text:
        start = text.read(4096).lstrip("\ufeff \t\n")
        text.seek(0)
        is_json = suffix in _JSON_SUFFIXES or start.startswith('{"' if suffix in _TABLE_SUFFIXES else ("{", "["))
        raw_rows = RawRows([], is_table=not is_json)
        for line, row in json_rows(text) if is_json else table_rows(text, is_known, as_written=as_written):
            raw_rows.lines.append(line)
            raw_rows.rows.append(row)
    if len(raw_rows.lines) > 1 and raw_rows.lines[0] == raw_rows.lines[1]:
        raw_rows.lines.clear()
    return raw_rows


@contextmanager
def _open_decompressed(path: Path) -> Iterator[BinaryIO]:
    with reporting_read_errors(path), path.open("rb") as raw:
        if not raw.seekable():
            raise InputError(f"{path} is a pipe, and a run may need to read it again. Write it to a file.")
        stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        try:
            yield stream
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{path} can't be unpacked. Was it cut short? {first_line(error)}") from None
