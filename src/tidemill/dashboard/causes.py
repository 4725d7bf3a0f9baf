"""What an error's text says of its cause, so that the tasks that broke in one way are counted together. No I/O."""

import re
from itertools import takewhile
from typing import NamedTuple

_LONGEST_HEADING = 300
_GROUP_MARGIN = re.compile(r"^ +\| ", re.MULTILINE)  # of an exception group's traceback
_FRAME = re.compile(r'^  File "(?P<folder>.*[/\\])?(?P<file>.*)", (?P<line>line \d+.*)', re.MULTILINE)
_UNINDENTED = re.compile(r"^\S.*?(?:(?<=:)\n.*)?$", re.MULTILINE)
_PARTICULARS = re.compile(r"""0x[0-9a-f]+|[-+]?\d[\d.,]*|"[^"]*"|\B'[^']*'""")
_ELLIPSIS = "\N{HORIZONTAL ELLIPSIS}"


class Diagnosis(NamedTuple):
    heading: str
    """The exception with the first line of its message."""
    place: str
    """The innermost frame that is no library's, if there is a traceback."""
    key: tuple[str, ...]
    """The same for all errors of one cause: where it was raised, or else its words without numbers and quotations."""


def diagnose(error: str) -> Diagnosis:
    frames = list(_FRAME.finditer(error := _GROUP_MARGIN.sub("", error)))
    found = _UNINDENTED.search(error, frames[-1].end() if frames else 0)
    heading = " ".join((found[0] if found else error).split())[:_LONGEST_HEADING]
    words = _PARTICULARS.sub("", heading)
    if not frames:
        return Diagnosis(heading, "", (words,))
    own = [frame for frame in frames if "/lib/python" not in (frame["folder"] or "")] or frames
    place, raised_at = (f"{frame['file']}, {frame['line']}" for frame in (own[-1], frames[-1]))
    return Diagnosis(heading, place, (words.partition(":")[0], place, raised_at))


def shared_heading(first: str, second: str) -> str:
    """The words that two headings begin and end with, and an ellipsis for those that differ."""
    if first == second:
        return first
    ours, theirs = first.split(), second.split()
    start = _common_start(ours, theirs)
    end = _common_start(ours[len(start) :][::-1], theirs[len(start) :][::-1])[::-1]
    return " ".join([*start, _ELLIPSIS, *end]).replace(f"{_ELLIPSIS} {_ELLIPSIS}", _ELLIPSIS)


def _common_start(ours: list[str], theirs: list[str]) -> list[str]:
    return [word for word, _ in takewhile(lambda pair: pair[0] == pair[1], zip(ours, theirs, strict=False))]
