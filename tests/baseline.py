"""The usual project, trained with no fault by the command. It is trained once, for all of pytest's workers."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock

from tests import project
from tidemill.run.result import Result

# As `python -m tidemill`, and notes what the driver has imported.
_COMMAND = """
import atexit, json, pathlib, sys
from tidemill.cli.app import main
atexit.register(lambda: pathlib.Path("imported.json").write_text(json.dumps([*sys.modules])))
main()
"""


@pytest.fixture(scope="session")
def by_command(tmp_path_factory, worker_id):
    """Its `folder`, its `status`, what it printed on `stdout` and `stderr`, and what it `imported`."""
    from tests import tiny

    own = tmp_path_factory.getbasetemp()
    folder = (own if worker_id == "master" else own.parent) / "baseline"
    with FileLock(f"{folder}.lock"):
        if not (ending := folder / "ending.json").exists():
            config = project.make(folder, tiny.save_usual(folder / "model"))
            command = [sys.executable, "-c", _COMMAND, "train", config]
            ended = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            ending.write_text(json.dumps({"status": ended.returncode, "stdout": ended.stdout, "stderr": ended.stderr}))
    imported = set(json.loads(Path(folder, "imported.json").read_text()))
    return SimpleNamespace(**json.loads(ending.read_text()), folder=folder / "runs/config", imported=imported)


@pytest.fixture(scope="session")
def unbroken(by_command):
    assert by_command.status == 0, by_command.stderr
    return Result(by_command.folder, by_command.folder / "model", project.lines(by_command.folder / "metrics.jsonl"))
