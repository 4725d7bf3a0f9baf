"""Kills the processes that an actor has started, however the actor itself ends.

A shell waits for a pipe that only the actor holds to close, and then runs this module. It finds the actor's
descendants by their process group, and those that have left the group by a random tag in their environment.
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

_TAG_VARIABLE = "TIDEMILL_RUNNER"
# In the background, so that the shell is not the actor's child, and survives when the actor kills its children.
_WAIT_AND_REAP = 'exec 3<&0; (read -r _ <&3; exec "$@") &'


def kill_children_on_exit() -> Path:
    """Call this in the actor before it starts a process. Returns a scratch path (not created), which is removed too."""
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)
    tag, (read_fd, write_fd) = secrets.token_hex(16), os.pipe()
    command = [sys.executable, "-P", "-m", __name__, str(os.getpid()), tag]
    quiet = subprocess.DEVNULL
    subprocess.run(
        ["/bin/sh", "-c", _WAIT_AND_REAP, "sh", *command], stdin=read_fd, stdout=quiet, stderr=quiet, process_group=0
    )
    os.close(read_fd)
    os.environ[_TAG_VARIABLE] = tag
    open_fds = [write_fd]
    os.register_at_fork(after_in_child=lambda: os.close(open_fds.pop()) if open_fds else None)
    return _scratch(tag)


def kill(processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _reap(group: int, tag: str) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)
    processes = psutil.process_iter(["environ"])
    kill([each for each in processes if (each.info["environ"] or {}).get(_TAG_VARIABLE) == tag])
    shutil.rmtree(_scratch(tag), ignore_errors=True)


def _scratch(tag: str) -> Path:
    return Path(tempfile.gettempdir(), f"tidemill-{tag}")


if __name__ == "__main__":
    _reap(int(sys.argv[1]), sys.argv[2])
