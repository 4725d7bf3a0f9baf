"""The config reference, generated from the options themselves by `make docs`."""

import json
from dataclasses import MISSING, Field, fields
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from tidemill.run.config import LABELLED, SECTIONS

_HEAD = """\
# Config reference

<!-- Generated from the code by `make docs`. -->

A config is a TOML file. It needs `model.name`, `data.train`, and a reward or a workflow; every other key has a
default. Paths are relative to the file. `--set section.key=value` overrides a key, and a path given that way is
looked for in the current folder first. An unknown key is an error.

The keys marked under *Resume* may change when a run resumes. A change to any other is refused.
"""
_KINDS = {
    bool: "true or false",
    int: "integer",
    float: "number",
    str: "text",
    Path: "path",
    list: "list",
    dict: "table",
}
_BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def reference() -> str:
    lines = [_HEAD]
    for name, section in (SECTIONS | {f"{key}.LABEL": kind for key, kind in LABELLED.items()}).items():
        lines += [f"## `[{name}]`\n", f"{section.__doc__}\n", "| Key | Takes | Default | Resume | Meaning |"]
        lines += ["|---|---|---|---|---|", *(_row(each) for each in fields(section) if each.metadata), ""]
    return "\n".join(lines)


def _row(option: Field[Any]) -> str:
    bounds = [f"{sign} {option.metadata[name]}" for name, sign in _BOUNDS.items() if name in option.metadata]
    default = option.default if option.default_factory is MISSING else option.default_factory()
    cells = [
        f"`{option.name}`",
        ", ".join([_kind(option.type), *bounds]),
        "required" if default is MISSING else "" if default is None else f"`{json.dumps(default)}`",
        "yes" if option.metadata["resumable"] else "",
        option.metadata["description"],
    ]
    return f"| {' | '.join(cells)} |"


def _kind(annotation: Any) -> str:
    if get_origin(annotation) is Literal:
        return ", ".join(f"`{json.dumps(value)}`" for value in get_args(annotation))
    if get_origin(annotation) in (UnionType, Union):
        return _kind(get_args(annotation)[0])
    return _KINDS[get_origin(annotation) or annotation]


if __name__ == "__main__":
    print(reference(), end="")
