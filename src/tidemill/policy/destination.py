"""The folder that a policy is saved to. It is complete or absent, and nothing that was there is lost."""

import json
import os
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError

from tidemill.core.errors import InputError, RunError, first_line
from tidemill.model.source import Pretrained
from tidemill.run.folder import durable, saved_model
from tidemill.run.folder.run_folder import RunFolder


def write_model(
    folder: Path, source: Pretrained, step: int, merged: bool, write: Callable[[Path], None]
) -> Path | None:
    """`source` is where the policy was loaded from. Returns where an earlier save is now, if there was one."""
    try:
        earlier = _earlier_step(folder, source)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with durable.atomic_write(folder) as partial:
            partial.mkdir()
            write(partial)
            saved_model.mark_complete(partial, step, merged)
            if earlier is not None:
                return saved_model.set_aside(folder, earlier, partial)
            if folder.exists():
                folder.rmdir()  # which fails if something has been put there meanwhile
    except (OSError, SafetensorError) as error:
        raise RunError(f"Writing to {folder} failed: {first_line(error)}. Save to another folder.") from None
    return None


def _earlier_step(folder: Path, source: Pretrained) -> int | None:
    """That of the model which is saved there. Raises if there is something else."""
    if not os.path.lexists(folder):
        return None
    if any(each and each.resolve().is_relative_to(folder) for each in source):
        what = "holds the model that this policy started from"
    elif Path.cwd().is_relative_to(folder):
        what = "is the current folder, or holds it"
    elif not folder.is_dir():
        what = "is a file"
    elif not any(folder.iterdir()):
        return None
    elif (run := RunFolder(folder.parent)).has_manifest and folder == run.model:
        what = "is a run's model"
    else:
        try:
            return int(json.loads((folder / saved_model.MARKER).read_text())["step"])
        except (OSError, ValueError, LookupError, TypeError):
            what = "has files, and is no model that Tidemill has saved"
    raise InputError(f"{folder} {what}. Save to a new folder.")
