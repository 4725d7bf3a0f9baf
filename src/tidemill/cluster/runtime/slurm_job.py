"""A private Ray cluster on all the nodes of the Slurm job that this process runs in.

The head is on this node. One job step runs `node_launcher` on each of the others, so they end when their control
connections close, however this process ends. The job can't replace a node, so the run stops if one leaves.
"""

import asyncio
import json
import os
import queue
import re
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from tidemill.cluster.autoscale import node_launcher
from tidemill.cluster.runtime.environment import START_S
from tidemill.cluster.runtime.port import DriverAddress, listening_on_thread
from tidemill.cluster.runtime.private import LOOPBACK, is_connected, starting_ray
from tidemill.core.errors import InputError, RunError
from tidemill.core.process import clock

ADDRESS = "slurm"
"""The `cluster.address` that asks for this."""

_EXIT_TIMEOUT_S = 60.0
# srun takes these for options. They describe the step that this process may be in, or the GPUs of the whole job.
_NOT_INHERITED = re.compile(r"SLURM_(CPU_BIND|MEM_BIND|DISTRIBUTION|GPUS$|CLUSTERS)")
_SEE_LOG = "The job's output may say why."


@dataclass(frozen=True)
class _Job:
    id: str
    own_node: str
    other_nodes: int


@contextmanager
def starting_on_job(ip: str) -> Iterator[Callable[[], None]]:
    """Like `starting_ray`, but the function returns once every node has joined. They reach this one at `ip`."""
    job = _enclosing_job()
    with starting_ray(ip if job.other_nodes else LOOPBACK) as connect_to_head, ExitStack() as stack:

        def connect() -> None:
            connect_to_head()
            if job.other_nodes:
                stack.enter_context(_Step(job).running(ip, sys.modules["ray"].get_runtime_context().gcs_address))

        yield connect


def _enclosing_job() -> _Job:
    if is_connected():
        raise InputError(f'cluster.address is "{ADDRESS}", but this process is already connected to a Ray.')
    try:
        job = _Job(
            os.environ["SLURM_JOB_ID"], os.environ["SLURMD_NODENAME"], int(os.environ["SLURM_JOB_NUM_NODES"]) - 1
        )
    except KeyError:
        hint = "Submit the run with sbatch, as examples/slurm/nodes.sbatch shows."
        raise InputError(f'cluster.address is "{ADDRESS}", but this is not a node of a Slurm job. {hint}') from None
    if job.other_nodes and not shutil.which("srun"):
        raise InputError(f'cluster.address is "{ADDRESS}", but srun: command not found. Put Slurm\'s commands in PATH.')
    return job


class _Step:
    """The job step that holds the other nodes."""

    def __init__(self, job: _Job) -> None:
        self._job = job
        self._arrivals: queue.Queue[None] = queue.Queue()
        self._fault: str | None = None
        self._is_in_use = False

    @contextmanager
    def running(self, ip: str, head: str) -> Iterator[None]:
        with ExitStack() as after_disconnecting, listening_on_thread(ip, self._hold_node) as driver:
            srun = self._start(head, driver)
            after_disconnecting.callback(self._end, srun)
            threading.Thread(target=self._watch, args=[srun], daemon=True).start()
            self._wait_for_nodes()
            try:
                self._is_in_use = True
                if self._fault:
                    raise RunError(self._fault)
                yield
            except (KeyboardInterrupt, RunError):
                if self._fault:
                    raise RunError(f"{self._fault}. {_SEE_LOG} Submit the job again to resume the run.") from None
                raise
            finally:
                self._is_in_use = False

    def _start(self, head: str, driver: DriverAddress) -> subprocess.Popen[bytes]:
        count, cpus = self._job.other_nodes, os.environ.get("SLURM_CPUS_PER_TASK")
        srun = ["srun", "--overlap", f"--nodes={count}", f"--ntasks={count}", "--ntasks-per-node=1"]
        srun += [f"--exclude={self._job.own_node}", "--export=ALL", "--kill-on-bad-exit=0", "--wait=0"]
        srun += [f"--cpus-per-task={cpus}"] if cpus else []  # some releases of Slurm don't hand it down to a step
        if "SLURM_GPUS" in os.environ and (gpus := os.environ.get("SLURM_GPUS_ON_NODE")):
            srun += [f"--gpus-per-node={gpus}"]
        inherited = {name: value for name, value in os.environ.items() if not _NOT_INHERITED.match(name)}
        # Preemption's SIGTERM reaches the nodes too, and the run needs them while it saves.
        node = [f"job-{self._job.id}", head, json.dumps({"CPU": None, "GPU": None}), node_launcher.NEVER]
        return subprocess.Popen(
            [*srun, sys.executable, "-P", "-m", node_launcher.__name__, *node],
            env=inherited | {node_launcher.DRIVER_VARIABLE: driver.text()},
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # so that only the driver gets Ctrl-C
        )

    def _wait_for_nodes(self) -> None:
        deadline, count = clock.now() + START_S, self._job.other_nodes
        for arrived in range(count):
            try:
                self._arrivals.get(timeout=max(0.0, deadline - clock.now()))
            except queue.Empty:
                self._fault = f"{count - arrived} of the job's {count + 1} nodes did not join in {START_S} s"
            if self._fault:
                raise RunError(
                    f"{self._fault}. {_SEE_LOG} Each node needs Tidemill in {sys.executable}, and must reach this one "
                    "at cluster.host."
                )

    async def _hold_node(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """The driver's end of a control connection. `node_launcher` describes the protocol."""
        try:
            await reader.readline()
            writer.write(node_launcher.ACCEPTED)
            if await reader.readline():
                self._arrivals.put(None)
            while await reader.readline():
                pass
        finally:
            self._fail(f"The node at {writer.get_extra_info('peername')[0]} has left the run")

    def _watch(self, srun: subprocess.Popen[bytes]) -> None:
        self._fail(f"srun, which holds the job's other nodes, has ended with status {srun.wait()}")

    def _fail(self, fault: str) -> None:
        if self._fault is None:
            self._fault = fault
            self._arrivals.put(None)
            if self._is_in_use:
                os.kill(os.getpid(), signal.SIGINT)  # on which the run saves what it can, and stops

    def _end(self, srun: subprocess.Popen[bytes]) -> None:
        try:
            srun.wait(_EXIT_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            srun.terminate()  # which kills its tasks
