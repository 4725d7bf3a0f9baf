"""Rows from JSON: objects one after another, as in JSON Lines, or in a list. The text is read in chunks.

The standard decoder parses each row. This module finds where each starts, and stops at a row that is too large.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, TextIO

from tidemill.core.errors import quote
from tidemill.data.limits import MAX_DEPTH, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, Row, RowError, check_value

_CHUNK_CHARACTERS = 2**20
# Files that were joined end to end have a byte-order mark where each began.
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
_LONGEST_TOKEN = len(r"\ud83d\ude00")


def json_rows(text: TextIO) -> Iterator[tuple[int, Row]]:
    """Each row, with the line on which it starts."""
    rows = _objects(text)
    first = list(islice(rows, 2))
    if len(first) == 1 and len(first[0][1]) == 1:
        ((line, only),) = first
        (inside,) = only.values()
        if inside and isinstance(inside, list) and all(type(each) is dict and "role" not in each for each in inside):
            return ((line, row) for row in inside)  # as in {"data": [...]}
    return chain(first, rows)


def _objects(text: TextIO) -> Iterator[tuple[int, Row]]:
    buffer, start, counted, line, is_in_list, has_ended = "", 0, 0, 1, False, False
    skip, decode = _BETWEEN_ROWS.match, _DECODER.raw_decode
    while True:
        start = skip(buffer, start).end()  # type: ignore[union-attr]
        line, counted = line + buffer.count("\n", counted, start), start
        try:
            if start == len(buffer):
                if has_ended and is_in_list:
                    raise ValueError("the file ends before its list does. Was it cut short?")
                if has_ended:
                    return
            elif buffer[start] == ("]" if is_in_list else "["):
                is_in_list, start = not is_in_list, start + 1
                continue
            else:
                row, end = decode(buffer, start)
                _check_row(row, buffer[start:end])
                yield line, row
                start = end
                continue
        except json.JSONDecodeError as error:
            is_truncated = error.msg.startswith("Unterminated") or len(buffer) - error.pos <= _LONGEST_TOKEN
            if has_ended or not is_truncated:
                raise RowError(f"line {line}", _syntax_error(error, start)) from None
            if len(buffer) - start > MAX_ROW_CHARACTERS:
                raise RowError(f"line {line}", TOO_LARGE) from None
        except RecursionError:
            raise RowError(f"line {line}", TOO_DEEP) from None
        except ValueError as error:
            raise RowError(f"line {line}", error) from None
        more = text.read(max(_CHUNK_CHARACTERS, len(buffer) - start))
        buffer, start, counted, has_ended = buffer[start:] + more, 0, 0, not more


def _check_row(row: Any, source: str) -> None:
    if type(row) is not dict:
        raise ValueError(f'{quote(row, 40)} is not an object. Write each task as {{"prompt": ...}}.')
    if len(source) > MAX_ROW_CHARACTERS:
        raise ValueError(TOO_LARGE)
    # Walking a row takes longer than parsing it, so only rows whose source looks suspect are walked.
    may_be_deep = len(source) > 2 * MAX_DEPTH and source.count("[") + source.count("{") > MAX_DEPTH
    if may_be_deep or r"\ud" in source or r"\uD" in source:
        check_value(row)


def _syntax_error(error: json.JSONDecodeError, start: int) -> str:
    near = quote(error.doc[max(start, error.pos - 20) : error.pos + 20])
    further = error.doc.count("\n", start, error.pos)
    where = f"{further} line{'s' * (further > 1)} further down" if further else f"at column {error.pos - start + 1}"
    return (
        f"not JSON {where}, near {near}: {error.msg.removesuffix(' at')}. "
        "Each task must be one whole object, with its text in straight double quotes."
    )


def _without_duplicate_keys(pairs: list[tuple[str, Any]]) -> Row:
    if len(result := dict(pairs)) < len(pairs):
        twice = next(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
        raise ValueError(f"{quote(twice)} is given twice. Keep one.")
    return result


_DECODER = json.JSONDecoder(object_pairs_hook=_without_duplicate_keys, strict=False)  # allows a raw tab in a string
