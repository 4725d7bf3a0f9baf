"""A saved model's folder: its marker, and making room for it without losing the earlier one or a user's files."""

import os
import shutil
from fnmatch import fnmatch
from itertools import count
from pathlib import Path

from tidemill.model import files
from tidemill.run.folder import durable
from tidemill.run.folder.damage.checksums import Checksums

MARKER = "tidemill.json"
# Whatever a save may write. Beside other weights, one of these would change the model that they load as.
_OF_THE_MODEL = [
    MARKER,
    "model*.safetensors",
    "adapter",
    files.CONFIG,
    files.INDEX,
    files.ADAPTER_CONFIG,
    files.ADAPTER_WEIGHTS,
    files.TOKENIZER_CONFIG,
    files.TEMPLATE,
    files.NAMED_TEMPLATES,
    *files.TOKENIZER_FILES,
    *files.BESIDE_TOKENIZER,
]


def has_any_weights(model: Path) -> bool:
    return files.has_weights(model) or (model / files.ADAPTER_WEIGHTS).is_file()


def is_of_the_model(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in _OF_THE_MODEL)


def mark_complete(model: Path, step: int, merged: bool, *, is_early: bool = False) -> None:
    """Write the marker and the checksums, after all the model's own files."""
    durable.write_json(model / MARKER, {"step": step, "merged": merged} | ({"stopped_early": True} if is_early else {}))
    Checksums.compute(model).write(model)


def set_aside(model: Path, step: int, successor: Path | None = None) -> Path:
    """Rename the folder after its step, and return it. The user's own files are in its `successor` too."""
    if successor and model.is_dir():
        _copy_user_s_files(model, successor)
    names = (f"{model.name}-step-{step:06d}{f'-{number}' if number > 1 else ''}" for number in count(1))
    return model.rename(next(path for path in map(model.with_name, names) if not os.path.lexists(path)))


def _copy_user_s_files(model: Path, successor: Path) -> None:
    for entry in model.iterdir():
        if os.path.lexists(target := successor / entry.name) or is_of_the_model(entry.name):
            continue
        if entry.is_dir() and not entry.is_symlink():
            shutil.copytree(entry, target, symlinks=True)
        else:
            shutil.copy2(entry, target, follow_symlinks=False)
