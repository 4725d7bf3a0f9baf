"""The process that starts and owns one node of a block. Its arguments are `BLOCK HEAD RESOURCES DRAIN_S`.

It keeps a control connection to the driver. When that closes or the node has left, it kills its descendants and exits.
So no job outlives its run, even on a Ray cluster that does. SIGTERM makes the node drain, unless `DRAIN_S` is `never`.

The protocol: it sends its block's name, waits for `ACCEPTED`, starts the node, and sends the node's id. Any later line
asks the driver to poll for drains at once.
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

from tidemill.cluster.autoscale.block_table import SHUTDOWN_GRACE_S
from tidemill.cluster.runtime import environment, own_job
from tidemill.cluster.runtime.port import DriverAddress
from tidemill.cluster.runtime.ray_internals import JoinedNode
from tidemill.cluster.runtime.supervisor import reap_children, signal_pipe
from tidemill.core.errors import InputError, RunError, first_line

DRIVER_VARIABLE = "TIDEMILL_RUN"
ACCEPTED = b"welcome\n"

NEVER = "never"

_CONNECT_TIMEOUT_S = 120.0
_LOOK_UP_TIMEOUT_S = 3.0


def main(block: str, head: str, resources: dict[str, float | None], drain_s: float | None) -> None:
    with _connect(block) as connection:
        os.environ.update(
            environment.LOW_OVERHEAD | environment.START_TIMEOUTS | dict(os.environ) | environment.NO_OUTSIDE_REQUESTS
        )
        environment.adopt_orphans()
        signals = signal_pipe()
        scratch = environment.new_scratch()
        try:
            resources = {"object_store_memory": environment.OBJECT_STORE_BYTES} | resources
            # The address by which this machine reaches the driver is one that the driver can reach too.
            node = JoinedNode(
                head, connection.getsockname()[0], f"{block}@{socket.gethostname()}", str(scratch), resources
            )
            connection.sendall(f"{node.id}\n".encode())
            _log(f"Node {node.id} has joined the Ray at {head}.")
            _supervise(node, connection, signals, drain_s)
        finally:
            environment.kill_descendants()
            shutil.rmtree(scratch, ignore_errors=True)


def _connect(block: str) -> socket.socket:
    if DRIVER_VARIABLE not in os.environ:
        raise RunError(f"{DRIVER_VARIABLE} is not set. The job must get the environment that it was submitted with.")
    driver = DriverAddress.parse(os.environ.pop(DRIVER_VARIABLE))
    try:
        connection = driver.call(_CONNECT_TIMEOUT_S)
        connection.settimeout(None)  # a driver that is suspended answers late, and keep-alive finds one that is gone
        connection.sendall(f"{block}\n".encode())
        is_accepted = connection.recv(len(ACCEPTED), socket.MSG_WAITALL) == ACCEPTED
    except OSError as error:
        raise RunError(
            f"The run at {driver.host}:{driver.port} can't be reached: {first_line(error)}. If it is still going, "
            "set cluster.host to an address of its machine that this one can reach."
        ) from None
    if not is_accepted:
        raise RunError("The run no longer wants this block.")
    return connection


def _supervise(node: JoinedNode, connection: socket.socket, signals: int, drain_s: float | None) -> None:
    is_draining = False
    while connection.fileno() not in select.select([connection.fileno(), signals], [], [])[0]:
        numbers = os.read(signals, 4096)
        if (status := reap_children().get(node.raylet_pid)) is not None:
            if status and not is_draining:
                raise RunError(f"Ray's raylet has ended with status {status}.")
            return _log("The node has left.")
        if signal.SIGTERM in numbers and not is_draining and drain_s is not None:
            is_draining, drain_s = True, _within_job(drain_s)
            _log(f"SIGTERM: draining for up to {drain_s:.0f} s.")
            try:
                node.drain(time.time() + drain_s)
            except Exception as error:  # Ray raises several kinds
                raise RunError(f"Ray's head does not answer, so this node leaves now: {first_line(error)}") from None
            connection.sendall(b"\n")
    return _log("The run has let this node go.")


def _within_job(drain_s: float) -> float:
    """Preemption may leave a Slurm job less time than that, and its runners need some of it to stop."""
    if job := own_job.job_id():
        with contextlib.suppress(InputError, OSError):
            left_s = max(0.0, own_job.look_up(job, _LOOK_UP_TIMEOUT_S).ends_at - time.time())
            return min(drain_s, max(left_s - SHUTDOWN_GRACE_S, left_s / 2))
    return drain_s


def _log(text: str) -> None:
    print(time.strftime("%Y-%m-%d %H:%M:%S"), text, flush=True)


if __name__ == "__main__":
    try:
        main(sys.argv[1], sys.argv[2], json.loads(sys.argv[3]), None if sys.argv[4] == NEVER else float(sys.argv[4]))
    except RunError as error:
        sys.exit(str(error))
