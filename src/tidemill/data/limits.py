"""The limits on a row in every format."""

from typing import Any

Row = dict[str, Any]

MAX_ROW_CHARACTERS = 16 * 2**20
MAX_DEPTH = 64

TOO_LARGE = f"a row may have at most {MAX_ROW_CHARACTERS:,} characters."
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep."


class RowError(Exception):
    """Raised by a reader, which knows the place, such as `line 4`, but not the file's name."""

    def __init__(self, place: str, fault: object) -> None:
        super().__init__(f"{place}: {fault}")


def check_value(value: Any, depth: int = 1) -> None:
    """Raise `ValueError` if the value is nested too deeply, or has text with a lone surrogate."""
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{value[error.start]!a} is half of a character. Complete or remove it.") from None
    elif isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            check_value(item, depth + 1)
