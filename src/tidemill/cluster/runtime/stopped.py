"""Which of Ray's processes on this machine, and of those that they have started, are stopped.

The kernel is asked, and not the process. So one that is busy, holds the GIL or waits for a disk is never among them.
"""

import contextlib
import os
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

import psutil

from tidemill.cluster.runtime import supervisor

RAY_SERVERS = ("raylet", "gcs_server")
# A younger process may not have taken its name yet.
_SETTLED_S = 30.0
_LOOK_S = 0.9

_settled: dict[int, psutil.Process | None] = {}  # None for one that has nothing to do with Ray


class StoppedProcess(NamedTuple):
    """Two are equal only if the process has not run in between."""

    pid: int
    created: float
    cpu_s: float
    name: str
    ancestors: tuple[int, ...]
    """Their pids, its parent's first."""
    node: str | None
    """If a raylet has started it, the id of that raylet's node."""
    job: str | None
    """The Ray job that it was started for."""
    is_supervisor: bool
    is_traced: bool
    """Whether a debugger or profiler holds it. It is then held up, but has not frozen."""


def is_stopped(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def frozen_cpu_s(process: psutil.Process) -> float | None:
    """Its CPU time, if a signal has stopped it. While that stays the same, it has not run."""
    with contextlib.suppress(psutil.Error):
        if process.status() == psutil.STATUS_STOPPED:
            return sum(process.cpu_times()[:2])
    return None


def wait_for_stopped(timeout_s: float, known: Collection[StoppedProcess]) -> list[StoppedProcess]:
    """All that are stopped, once any is that is not `known`, or at the timeout. It never returns at once."""
    deadline = time.monotonic() + timeout_s
    while True:
        time.sleep(_LOOK_S)
        found = stopped_processes()
        if time.monotonic() >= deadline or any(each not in known for each in found):
            return found


def stopped_processes() -> list[StoppedProcess]:
    found = []
    for process in filter(is_stopped, _candidates()):
        with contextlib.suppress(psutil.Error):
            if _is_of_ray(process):
                found.append(_describe(process))
    return found


def send_signal(stopped: StoppedProcess, number: int, ancestor: int | None = None) -> None:
    """To the process, and first to that one of its ancestors."""
    with contextlib.suppress(psutil.Error):
        if (process := psutil.Process(stopped.pid)).create_time() == stopped.created:  # or the pid is another's by now
            for each in [*(parent for parent in process.parents() if parent.pid == ancestor), process]:
                each.send_signal(number)


def _candidates() -> Iterator[psutil.Process]:
    """A large machine has thousands of processes, so those of others are read only once."""
    pids = psutil.pids()
    for pid in _settled.keys() - pids:
        _settled.pop(pid, None)
    for pid in pids:
        if pid not in _settled:
            try:
                if time.time() - (process := psutil.Process(pid)).create_time() < _SETTLED_S:
                    yield process
                    continue
                _settled[pid] = process if _is_of_ray(process) else None
            except psutil.Error:
                continue
        if known := _settled.get(pid):
            yield known


def _is_of_ray(process: psutil.Process) -> bool:
    if process.uids().real != os.getuid():
        return False
    return any(_name(each) in RAY_SERVERS or _name(each).startswith("ray::") for each in [process, *process.parents()])


def _name(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.Error):
        return "".join(process.cmdline()[:1]).rpartition("/")[2]
    return ""


def _describe(process: psutil.Process) -> StoppedProcess:
    parents, times = process.parents(), process.cpu_times()
    flags = parents[0].cmdline() if parents and _name(parents[0]) == "raylet" else []
    return StoppedProcess(
        pid=process.pid,
        created=process.create_time(),
        cpu_s=times.user + times.system,
        name=_name(process),
        ancestors=tuple(each.pid for each in parents),
        node=next((each.partition("=")[2] for each in flags if each.startswith("--node_id=")), None),
        job=process.environ().get("RAY_JOB_ID"),
        is_supervisor=supervisor.__file__ in process.cmdline(),
        is_traced=process.status() == psutil.STATUS_TRACING_STOP,
    )
