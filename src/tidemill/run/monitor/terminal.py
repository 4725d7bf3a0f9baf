"""Writing to a terminal. Text from a user or a model stays text there: it is never markup or a control sequence."""

import re

from rich.console import Console

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def new_console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: str, console: Console) -> str:
    """With control characters, and those that the console can't encode, written as escapes."""
    escaped = _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)
    return escaped.encode(console.encoding, "backslashreplace").decode(console.encoding)


def one_line(text: str, limit: int) -> str:
    text = text.strip().replace("\n", "\\n").replace("\t", " ")
    return text if len(text) <= limit else text[: limit - 3] + "..."
