"""The file of `eval --out`. It takes the place of no file but an earlier one of its kind."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tidemill.core.errors import InputError, RunError
from tidemill.core.text_files import encodable
from tidemill.data.memory_rows import as_json_value
from tidemill.run.folder import durable

_OTHER_FORMATS = (".csv", ".tsv", ".parquet", ".xlsx", ".gz")


def check_out(path: Path) -> None:
    """Refuse a path before any work is done for it."""
    if path.suffix.lower() in _OTHER_FORMATS:
        raise InputError(f"--out writes JSON Lines. Name the file {path.with_suffix('.jsonl')}.")
    if os.path.lexists(path) and not _may_be_replaced(path):
        raise InputError(f"--out: {path} is there already, and is not from an evaluation. Name a new file.")
    existing = next(folder for folder in path.absolute().parents if os.path.lexists(folder))
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise InputError(f"--out: {path} can't be written, since {existing} is no folder that you may write in.")


def write_lines(path: Path, lines: Iterable[dict[str, Any]]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with durable.atomic_write(path) as partial, partial.open("w", encoding="utf-8") as file:
            for line in lines:
                file.write(encodable(json.dumps(line, ensure_ascii=False, default=as_json_value)) + "\n")
    except OSError as error:
        raise RunError(f"{path} can't be written: {error.strerror}.") from None


def _may_be_replaced(path: Path) -> bool:
    with suppress(OSError, ValueError, AttributeError, RecursionError):
        if path.is_file():
            with path.open("rb") as file:
                first = file.readline(2**28)
            return not first or json.loads(first).keys() >= {"row", "task", "rollouts"}
    return False
