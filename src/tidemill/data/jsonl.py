"""Reading JSON Lines. Every fault is reported with its line, and blank lines are not rows."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from tidemill.core.errors import InputError, quote
from tidemill.core.text_files import open_text

MAX_ROW_CHARACTERS = 16 * 2**20
MAX_DEPTH = 64

_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep."
_OTHER_FORMATS = {".csv", ".tsv", ".parquet", ".gz", ".xlsx", ".arrow"}


def read_jsonl(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row, with its line number."""
    if path.suffix.lower() in _OTHER_FORMATS:
        raise InputError(f"{path}: a task file must be plain JSON Lines, with one object to a line.")
    with open_text(path) as text:
        for number, line in enumerate(iter(partial(text.readline, MAX_ROW_CHARACTERS + 1), ""), start=1):
            try:
                if len(line) > MAX_ROW_CHARACTERS:
                    raise ValueError(f"a row may have at most {MAX_ROW_CHARACTERS:,} characters.")
                # Files that were joined end to end have a byte-order mark where each began.
                if line := line.lstrip("\ufeff").rstrip():
                    yield number, _parse(line)
            except ValueError as error:
                raise InputError(f"{path}, line {number}: {error}") from None


def _parse(line: str) -> dict[str, Any]:
    try:
        row = _DECODER.decode(line)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        near = quote(line[max(0, error.pos - 20) : error.pos + 20])
        raise ValueError(
            f"not JSON at column {error.colno}, near {near}: {error.msg.removesuffix(' at')}. "
            "Each line must be one whole object, with its text in straight double quotes."
        ) from None
    if not isinstance(row, dict):
        raise ValueError(f'{quote(row, 40)} is not an object. Put each task on its own line, as {{"prompt": ...}}.')
    _check(row, depth=1)
    return row


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"{quote(key)} is given twice. Keep one.")
        result[key] = value
    return result


def _check(value: Any, depth: int) -> None:
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{value[error.start]!a} is half of a character. Complete or remove it.") from None
    elif isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check(item, depth + 1)


_DECODER = json.JSONDecoder(object_pairs_hook=_object, strict=False)  # not strict: a typed tab is a tab
