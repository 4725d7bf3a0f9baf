"""The process that holds one node of a block. Its arguments are `BLOCK HEAD RESOURCES DRAIN_S`.

It keeps a connection to the driver, its tether, and ends with everything below it when that closes or the node has
left. So no job outlives its run, even on a Ray that does. SIGTERM makes the node drain.

On the tether it sends its block's name and, once welcomed and started, its node's id. Any later line means "look".
"""

import contextlib
import json
import os
import select
import shutil
import signal
import socket
import sys
import time

from tidemill.cluster.runtime import environment
from tidemill.cluster.runtime.port import Contact
from tidemill.cluster.runtime.ray_internals import JoinedNode
from tidemill.core.errors import RunError, first_line

CONTACT = "TIDEMILL_RUN"
WELCOME = b"welcome\n"

_WELCOME_S = 120.0


def main(block: str, head: str, resources: dict[str, float], drain_s: float) -> None:
    with _tether(block) as tether:
        os.environ.update(environment.LEAN | environment.PATIENT | dict(os.environ) | environment.QUIET)
        environment.adopt_orphans()
        signals = _signals_as_bytes()
        scratch = environment.new_scratch()
        try:
            resources = {"object_store_memory": environment.OBJECT_STORE_BYTES} | resources
            # The address by which this machine reaches the driver is one by which it can be reached.
            node = JoinedNode(head, tether.getsockname()[0], f"{block}@{socket.gethostname()}", str(scratch), resources)
            tether.sendall(f"{node.id}\n".encode())
            _say(f"Node {node.id} has joined the Ray at {head}.")
            _hold(node, tether, signals, drain_s)
        finally:
            environment.kill_descendants()
            shutil.rmtree(scratch, ignore_errors=True)


def _tether(block: str) -> socket.socket:
    if CONTACT not in os.environ:
        raise RunError(f"{CONTACT} is not set. The job must get the environment that it was submitted with.")
    contact = Contact.parse(os.environ.pop(CONTACT))
    try:
        tether = contact.call(_WELCOME_S)
        tether.sendall(f"{block}\n".encode())
        is_welcome = tether.recv(len(WELCOME), socket.MSG_WAITALL) == WELCOME
    except OSError as error:
        raise RunError(
            f"The run at {contact.host}:{contact.port} can't be reached: {first_line(error)}. If it is still going, "
            "set cluster.host to an address of its machine that this one can reach."
        ) from None
    if not is_welcome:
        raise RunError("The run no longer wants this block.")
    return tether


def _hold(node: JoinedNode, tether: socket.socket, signals: int, drain_s: float) -> None:
    is_draining = False
    while tether.fileno() not in select.select([tether.fileno(), signals], [], [])[0]:
        numbers = os.read(signals, 4096)
        if (status := _reap_children().get(node.raylet_pid)) is not None:
            if status and not is_draining:
                raise RunError(f"Ray's raylet has ended with status {status}.")
            return _say("The node has left.")
        if signal.SIGTERM in numbers and not is_draining:
            is_draining = True
            _say(f"SIGTERM: draining for up to {drain_s:g} s.")
            node.drain(time.time() + drain_s)
            tether.sendall(b"\n")
    return _say("The run has let this node go.")


def _signals_as_bytes() -> int:
    """A descriptor from which the number of each signal can be read."""
    ours, theirs = os.pipe()
    os.set_blocking(theirs, False)
    signal.set_wakeup_fd(theirs)
    for number in (signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, lambda *_: None)
    return ours


def _reap_children() -> dict[int, int]:
    """The exit status of each that has ended."""
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    return ended


def _say(text: str) -> None:
    print(time.strftime("%Y-%m-%d %H:%M:%S"), text, flush=True)


if __name__ == "__main__":
    try:
        main(sys.argv[1], sys.argv[2], json.loads(sys.argv[3]), float(sys.argv[4]))
    except RunError as error:
        sys.exit(str(error))
