"""Declaring options as plain dataclass fields.

A field carries its own documentation and bounds. Pydantic enforces the bounds where a config is read, and the
config reference is generated from the same fields, so neither can drift from the code.
"""

import dataclasses
from typing import Any, ClassVar


class Options:
    """The base of a config section."""

    __pydantic_config__: ClassVar[dict[str, Any]] = {"extra": "forbid", "allow_inf_nan": False}


def option(default: Any, description: str, *, resumable: bool = False, **bounds: float) -> Any:
    """One option. A default of `...` makes it required.

    `resumable` marks an option that doesn't alter what a run means, and so may change when the run resumes.
    `bounds` are pydantic's: `ge`, `gt`, `le` and `lt`.
    """
    metadata: dict[str, Any] = {"description": description, "resumable": resumable, **bounds}
    if bounds:
        metadata["strict"] = True  # or `steps = true` would mean one step
    if default is ...:
        return dataclasses.field(metadata=metadata)
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)
