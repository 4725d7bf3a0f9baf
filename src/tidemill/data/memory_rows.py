"""Rows that a program gives in place of a file: a list of dicts, or a `datasets.Dataset`."""

import copy
import json
import os
from collections.abc import Mapping
from typing import Any

from tidemill.core.errors import InputError, first_line, listing
from tidemill.data.config import MemoryRows
from tidemill.data.limits import MAX_ROW_CHARACTERS, TOO_LARGE, Row, RowError, check_value


def rows_of(given: MemoryRows) -> list[Row]:
    """A copy, so that a run is not changed by what the program does later."""
    match rows := given.rows:
        case list() | tuple():
            return [_checked(row, f"row {number}") for number, row in enumerate(rows, 1)]
        case Mapping():
            raise InputError(f"{given} has the keys {listing(map(str, rows))}. Give one split, or a list of rows.")
        case _ if hasattr(rows, "with_format") and hasattr(rows, "__len__"):
            from tidemill.data.arrow_rows import loaded_rows

            return loaded_rows(rows)
    hint = 'frame.to_dict("records")' if hasattr(rows, "iloc") else "list(rows)"
    kinds = "a path, a list of dicts or a datasets.Dataset"
    raise InputError(f"{given} is of the type {type(rows).__name__}, and must be {kinds}. {hint} makes a list.")


def as_json_value(value: Any) -> Any:
    """What stands for a value that JSON lacks. An array's text would leave out its middle, and a set's has no order."""
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _checked(row: Any, place: str) -> Row:
    if not (isinstance(row, Mapping) and all(isinstance(name, str) for name in row)):
        hint = " Several files make a [mixture]." if isinstance(row, str | os.PathLike) else ""
        raise RowError(
            place, f'it is {row!r:.80}. Each must be a dict, such as {{"prompt": ..., "answer": ...}}.{hint}'
        )
    try:
        check_value(row := dict(row))
        if len(json.dumps(row, sort_keys=True, ensure_ascii=False, default=as_json_value)) > MAX_ROW_CHARACTERS:
            raise ValueError(TOO_LARGE)
        return copy.deepcopy(row)
    except ValueError as error:
        raise RowError(place, error) from None
    except (TypeError, RecursionError) as error:
        raise RowError(place, f"it can't be copied and compared: {first_line(error)}.") from None
