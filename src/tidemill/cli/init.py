"""`tidemill init`: copy a recipe for the user to edit. It overwrites nothing."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from tidemill import recipes
from tidemill.core.errors import InputError, RunError, listing
from tidemill.run.monitor.terminal import new_console, printable

_MADE_FILES = ["eval.jsonl", "train.jsonl"]
"""What a recipe's `make_*.py` writes beside itself, in place of task files that would be large to package."""


def write_recipe(recipe: str, target: Path) -> None:
    sources = sorted(path for path in recipes.folder(recipe).iterdir() if path.is_file())
    maker = next((target / source.name for source in sources if source.match("make_*.py")), None)
    names = [source.name for source in sources] + (_MADE_FILES if maker else [])
    if taken := [name for name in names if os.path.lexists(target / name)]:
        raise InputError(f"{target} already has {listing(taken)}. Give another folder.")
    try:
        target.mkdir(parents=True, exist_ok=True)
        for source in sources:
            (target / source.name).write_bytes(source.read_bytes())
    except OSError as error:
        raise InputError(f"{target} can't be written: {error.strerror}.") from None
    if maker:
        _make_tasks(maker)

    config, console = shlex.quote(str(target / "config.toml")), new_console()
    message = f"Wrote {', '.join(names)} into {target}. Make them yours, and then:\n\n"
    if (fetch := target / "fetch.sh").name in names:
        message += f"    sh {shlex.quote(str(fetch))}\n"
    message += "\n".join(f"    tidemill {command} {config}" for command in ("check", "try", "train"))
    console.print(printable(message, console))


def _make_tasks(script: Path) -> None:
    # -E, since PYTHONSAFEPATH would hide the modules beside the script.
    finished = subprocess.run([sys.executable, "-B", "-E", script.absolute()], capture_output=True, text=True)
    if finished.returncode:
        cause = finished.stderr.strip().rpartition("\n")[2]
        raise RunError(f"{script} has not written the tasks: {cause}. Once that is fixed, run it with Python.")
