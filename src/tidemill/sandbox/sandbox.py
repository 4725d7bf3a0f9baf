"""A sandbox, from the outside. Whatever a program does is its `Outcome`, and only the sandbox's own failure raises."""

import json
import os
import socket
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from functools import cache
from typing import Any, NamedTuple, Self

from tidemill.core.errors import InputError, TidemillError
from tidemill.core.process import clock
from tidemill.sandbox import bubblewrap
from tidemill.sandbox.config import SandboxConfig

# However busy the machine is, a program is ended after this many times its limit on the clock.
_MOST_SLOWDOWN = 10
_START_S = 120
_LOOK_S = 1.0
_COUNT_PROCESSES = """
import os, signal
for started in range(3):
    try:
        os.fork() or signal.pause()
    except OSError:
        break
print(started)
"""
_MENDS = {
    "Unknown option": "It needs bubblewrap 0.7 or newer, as from: conda install -c conda-forge bubblewrap",
    "bwrap: execvp": "Python must run with only its own lib folder and the system's.",
    "bwrap:": "The system must let this user make namespaces. In Docker, pass --security-opt with each of "
    "seccomp=unconfined, apparmor=unconfined and systempaths=unconfined. On Ubuntu 24.04, give bwrap an AppArmor "
    "profile. Elsewhere, see sysctl user.max_user_namespaces.",
    "": "Python must run with only its own lib folder and the system's, and under root be readable by all users.",
}


class SandboxFailed(TidemillError):
    """A sandbox has not started, or has died."""


class Outcome(NamedTuple):
    end: int | str
    """The exit status, which is negative for a signal, or the name of the limit at which the program was ended."""
    stdout: str
    stderr: str
    report: str
    """What the script has written to descriptor 3."""
    is_stdout_cut: bool

    def failure(self, config: SandboxConfig) -> str | None:
        """In words for a model."""
        if isinstance(self.end, str):
            limit = f"{config.timeout_s:g} s" if self.end == "timeout_s" else f"{config.memory_mb} MB of memory"
            return f"The program was ended at its limit of {limit}."
        if self.end < 0:
            return f"The program was ended by signal {-self.end}."
        return f"The program exited with status {self.end}." if self.end else None


class Sandbox:
    """Runs one program at a time, each a call of `main` in the script `inside/SCRIPT.py`.

    The folder lasts until `close`, and no process outlasts its program. The thread that makes it must outlive it.
    """

    def __init__(self, config: SandboxConfig, script: str = "program") -> None:
        self._limits = asdict(config) | {"clock_s": config.timeout_s * _MOST_SLOWDOWN}
        self._running = threading.Lock()
        with _as_failure(), ExitStack() as stack:
            # Standard input is a file and not a pipe, since contest programs ask for its size.
            self._stdin, self._errors = (stack.enter_context(tempfile.TemporaryFile(buffering=0)) for _ in range(2))
            os.fchmod(self._stdin.fileno(), 0o444)
            self._channel, theirs = map(stack.enter_context, socket.socketpair())
            self._channel.settimeout(_LOOK_S)
            with theirs:
                self._process = bubblewrap.start(config, script, stdin=self._stdin, stdout=theirs, stderr=self._errors)
            self._files = stack.pop_all()

    def run(self, *, stdin: str = "", max_output_bytes: int | None = None, **arguments: Any) -> Outcome:
        limits = self._limits | ({"max_output_bytes": max_output_bytes} if max_output_bytes else {})
        with self._running, _as_failure():
            self._stdin.truncate(0)
            os.pwrite(self._stdin.fileno(), stdin.encode(errors="replace"), 0)
            self._stdin.seek(0)
            with suppress(OSError):
                if reply := self._exchange(json.dumps([limits, arguments]).encode() + b"\n"):
                    return Outcome(*json.loads(reply))
            self._end()
            self._errors.seek(0)
            said = self._errors.read().decode(errors="replace").strip().splitlines()
        reason = said[-1].rstrip(".") if said else f"bwrap ended with status {self._process.returncode}"
        raise SandboxFailed(f"The sandbox for the model's code has failed: {reason}.")

    def close(self) -> None:
        """Another thread may call it, to end a program."""
        self._end()
        with self._running:
            self._files.close()

    def _exchange(self, request: bytes) -> bytearray | None:
        """The reply's line, if it comes. A socket's own timeout would run on through a suspension."""
        unsent, reply, deadline = memoryview(request), bytearray(), clock.now() + self._limits["clock_s"] + _START_S
        while clock.now() < deadline:
            with suppress(TimeoutError):
                if unsent:
                    unsent = unsent[self._channel.send(unsent, socket.MSG_NOSIGNAL) :]
                    continue
                if not (more := self._channel.recv(2**16)):
                    break
                reply += more
                if reply.endswith(b"\n"):
                    return reply
        return None

    def _end(self) -> None:
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)
        try:
            self._process.wait(10)  # killing bwrap at once would leave its child for a container's init to collect
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@contextmanager
def _as_failure() -> Iterator[None]:
    """A machine that is out of descriptors or disk is not the program's doing."""
    try:
        yield
    except OSError as error:
        raise SandboxFailed(f"The sandbox for the model's code has failed: {error}.") from None


@cache
def require_sandbox() -> None:
    """Refuses a machine on which no sandbox starts, or on which its limit on processes doesn't hold."""
    try:
        with Sandbox(SandboxConfig(max_processes=2)) as sandbox:
            outcome = sandbox.run(code=_COUNT_PROCESSES)
        if outcome.end:
            raise SandboxFailed(f"Python fails in the sandbox: {outcome.stderr.strip()[-200:] or outcome.end}.")
    except SandboxFailed as error:
        raise InputError(f"{error} {next(mend for sign, mend in _MENDS.items() if sign in str(error))}") from None
    if outcome.stdout != "1\n":
        raise InputError(
            "No sandbox can start for the model's code: this system doesn't limit a sandbox's processes. "
            "It needs Linux 5.14 or newer, and under root a user with the id 65534."
        )
