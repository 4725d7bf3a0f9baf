"""`tidemill init`: copy a recipe for the user to edit. It overwrites nothing."""

import os
import shlex
from pathlib import Path

from tidemill import recipes
from tidemill.core.errors import InputError, listing
from tidemill.run.monitor.terminal import new_console, printable


def write_recipe(recipe: str, target: Path) -> None:
    sources = sorted(path for path in recipes.folder(recipe).iterdir() if path.is_file())
    if taken := [source.name for source in sources if os.path.lexists(target / source.name)]:
        raise InputError(f"{target} already has {listing(taken)}. Give another folder.")
    try:
        target.mkdir(parents=True, exist_ok=True)
        for source in sources:
            (target / source.name).write_bytes(source.read_bytes())
    except OSError as error:
        raise InputError(f"{target} can't be written: {error.strerror}.") from None

    config, console = shlex.quote(str(target / "config.toml")), new_console()
    written = ", ".join(source.name for source in sources)
    message = f"Wrote {written} into {target}. Make them yours, and then:\n\n"
    if (fetch := target / "fetch.sh").name in (source.name for source in sources):
        message += f"    sh {shlex.quote(str(fetch))}\n"
    console.print(printable(f"{message}    tidemill check {config}\n    tidemill train {config}", console))
