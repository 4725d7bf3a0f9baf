"""Ending the processes that an actor has started, however the actor itself ends.

A shell waits for the end of a pipe that only the actor holds, and then runs this module. It finds the actor's
descendants by their process group, and those that have left the group by a random mark in their environment.
"""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import psutil

_MARK = "TIDEMILL_RUNNER"
# In the background, so that it is no child of the actor's, and isn't killed with those.
_WAIT_AND_REAP = 'exec 3<&0; (read -r _ <&3; exec "$@") &'


def watch_over_children() -> Path:
    """Call it in the actor, before it has any. Returns a path, not yet made, that goes with the actor too."""
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)
    mark, (theirs, ours) = secrets.token_hex(16), os.pipe()
    command = [sys.executable, "-P", "-m", __name__, str(os.getpid()), mark]
    quiet = subprocess.DEVNULL
    subprocess.run(
        ["/bin/sh", "-c", _WAIT_AND_REAP, "sh", *command], stdin=theirs, stdout=quiet, stderr=quiet, process_group=0
    )
    os.close(theirs)
    os.environ[_MARK] = mark
    held = [ours]
    os.register_at_fork(after_in_child=lambda: os.close(held.pop()) if held else None)
    return _scratch(mark)


def kill(processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _reap(group: int, mark: str) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)
    kill([each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get(_MARK) == mark])
    shutil.rmtree(_scratch(mark), ignore_errors=True)


def _scratch(mark: str) -> Path:
    return Path(tempfile.gettempdir(), f"tidemill-{mark}")


if __name__ == "__main__":
    _reap(int(sys.argv[1]), sys.argv[2])
