"""Rows from CSV and TSV. The separator and the header are found from the file's start, and every cell stays text."""

import ast
import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TextIO

from tidemill.core.errors import quote
from tidemill.data.limits import MAX_ROW_CHARACTERS, TOO_LARGE, Row, RowError, check_value

_SEPARATORS = ",;\t|"
_SAMPLED_ROWS = 100
_PADDING = " \xa0"
CHAT_START = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")

Record = tuple[int, list[str], dict[int, str]]
"""A record's first line, its stripped cells, and if stripping has changed any, the quoted ones by column."""


class _BadQuotes(RowError):
    pass


class _Header(NamedTuple):
    score: tuple[float, ...]
    line: int
    cells: list[str]
    separator: str


def table_rows(text: io.TextIOWrapper, is_known: Callable[[str], bool], *, as_written: bool) -> list[tuple[int, Row]]:
    """`is_known` says whether a cell names an expected column. `as_written` leaves quoted cells as they are."""
    rows = _table_rows(text, is_known, as_written)
    # Where all lines end alike, that is the doing of an editor or of git. Otherwise, a cell's line ends are its own.
    if as_written and isinstance(text.newlines, tuple) and any("\n" in str(v) for _, row in rows for v in row.values()):
        text.seek(0)
        text.reconfigure(newline="")
        return _table_rows(text, is_known, as_written)
    return rows


def _table_rows(text: TextIO, is_known: Callable[[str], bool], as_written: bool) -> list[tuple[int, Row]]:
    limit = csv.field_size_limit(MAX_ROW_CHARACTERS + 1)
    try:
        headers = [header for each in _SEPARATORS if (header := _find_header(text, each, is_known))]
        if not headers:
            list(_records(text, ","))  # raises the file's error, unless the file is empty
            return []
        header = max(headers, key=lambda header: header.score)
        try:
            return list(_rows(_records(text, header.separator, keep_quoted=as_written), header))
        except _BadQuotes:
            if header.separator != "\t":
                raise
            # Many programs write tabs between cells, and quote nothing.
            return list(_rows(_records(text, "\t", quoting=csv.QUOTE_NONE), header))
    finally:
        csv.field_size_limit(limit)


def _find_header(text: TextIO, separator: str, is_known: Callable[[str], bool]) -> _Header | None:
    """The first row that names a known column and is as wide as the rows below. Anything above it is a title."""
    sample: list[Record] = []
    with suppress(RowError):
        sample.extend(islice(_records(text, separator, strict=False), _SAMPLED_ROWS))
    if not sample:
        return None
    widths = [max(column for column, cell in enumerate(cells) if cell) + 1 for _, cells, _ in sample]
    named = [index for index, (_, cells, _) in enumerate(sample) if any(map(is_known, cells))]
    wide_enough = [index for index in named if widths[index] == max(widths[index:])]
    usual = Counter(widths).most_common(1)[0][0]
    index = (wide_enough or named or [next(index for index, width in enumerate(widths) if width >= usual)])[0]
    line, cells, _ = sample[index]
    same_width_share = sum(len(each) == len(cells) for _, each, _ in sample[index:]) / len(sample[index:])
    return _Header((bool(named), widths[index] > 1, same_width_share, widths[index]), line, cells, separator)


def _records(text: TextIO, separator: str, *, keep_quoted: bool = False, **csv_options: Any) -> Iterator[Record]:
    """The non-empty records, from the start of the file."""
    line, size, source = 1, 0, list[str]()

    def lines() -> Iterator[str]:
        nonlocal size
        for each in iter(partial(text.readline, MAX_ROW_CHARACTERS + 1), ""):
            if (size := size + len(each)) > MAX_ROW_CHARACTERS:
                raise RowError(f"line {line}", f"{TOO_LARGE} Is a quote left open?")
            source.append(each.lstrip("\ufeff"))
            yield source[-1]

    text.seek(0)
    csv_options.setdefault("strict", True)
    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=True, **csv_options)
    try:
        for cells in reader:
            if "".join(cells).strip():
                stripped = [cell.rstrip(_PADDING) for cell in cells]
                yield line, stripped, _quoted("".join(source), cells) if keep_quoted and stripped != cells else {}
            source.clear()
            line, size = reader.line_num + 1, 0
    except csv.Error:
        hint = 'A cell that starts with " must end with one, and have "" for each inside it.'
        raise _BadQuotes(f"line {line}", f"its quotes don't pair up. {hint}") from None


def _quoted(source: str, cells: list[str]) -> dict[int, str]:
    """By column, the cells that had quotes around them in the record's source, which the csv module doesn't tell."""
    quoted, position = {}, 0
    for column, cell in enumerate(cells):
        while source.startswith(" ", position):
            position += 1
        if source.startswith('"', position):
            quoted[column] = cell
            position += cell.count('"') + 2
        position += len(cell) + 1
    return quoted


def _rows(records: Iterable[Record], header: _Header) -> Iterator[tuple[int, Row]]:
    names, width = header.cells, len(header.cells)
    if twice := [name for name, count in Counter(filter(None, names)).items() if count > 1]:
        raise RowError(f"line {header.line}", f"the column {quote(twice[0])} is there twice. Rename one.")
    # A first column without a name is the index that pandas and R write.
    nameless = [column for column, name in enumerate(names) if column and not name]
    for line, cells, quoted in records:
        if line <= header.line or cells == names:  # files that were joined each have their header
            continue
        if len(cells) != width or nameless:
            cells += [""] * (width - len(cells))
            if stray := next(filter(None, [*(cells[column] for column in nameless), *cells[width:]]), None):
                hint = f"Name it in line {header.line}, or put quotes around text that has a {quote(header.separator)}."
                raise RowError(f"line {line}", f"{quote(stray, 40)} is in a column that has no name. {hint}")
        row: Row = {name: quoted.get(column, cells[column]) for column, name in enumerate(names)}
        row.pop("", None)
        for name, cell in row.items():
            if cell[:1] == "[" and CHAT_START.match(cell):
                row[name] = _parse_chat(cell, line)
        yield line, row


def _parse_chat(cell: str, line: int) -> Any:
    """Parse chat messages that are written as JSON or as a Python literal."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            check_value(chat := json.loads(json.dumps(parse(cell))))
            return chat
    raise RowError(f"line {line}", f"{quote(cell, 40)} starts like chat messages, and can't be read. Write it as JSON.")
