"""Finds our actors that have frozen, on any node, and kills them. From there on, a freeze is a death like any other.

It runs on threads of the driver, so it is suspended with the run, and goes on while a call to Ray blocks. Another node
is looked at by a short Ray task, which unlike an actor doesn't keep that node from draining. The more nodes there are,
the longer a task waits for something to stop, so the driver's work hardly grows with them.

What can't be replaced is continued instead: a private Ray's raylet or GCS, a worker that has no actor yet (for which
Ray would wait minutes), and a command's supervisor (which alone knows what the command has started).
A process that a debugger holds is left as it is.
"""

import contextlib
import logging
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import ray

from tidemill.cluster.autoscale.lease import on_node
from tidemill.cluster.runtime import ray_internals
from tidemill.cluster.runtime.stopped import (
    RAY_SERVERS,
    StoppedProcess,
    send_signal,
    stopped_processes,
    wait_for_stopped,
)
from tidemill.core.process import clock

_LOOK_S = 0.5
# With nothing stopped, no more tasks than this are sent in a second, to all nodes together.
_TASKS_PER_S = 50
# This long after a task should have ended, its own worker may be what has frozen, and another is sent.
_ANSWER_S = 5.0
# How often the actors' table is read: while one of ours has no node yet, and otherwise, since actors die or restart.
_PLACING_S, _RELISTING_S = 2.0, 60.0
# Well before Ray gives up on its own processes, after about a minute.
_RAY_S = 10.0

_log = logging.getLogger(__name__)


@dataclass
class Watched:
    """What is known of one actor."""

    with_children: bool
    is_stopped: bool = False
    has_frozen: bool = False
    """Whether it has been killed for that."""


class _Owner(NamedTuple):
    """The actor that a stopped process is, or has been started by."""

    name: str
    pid: int
    watched: Watched


@dataclass
class _Sighting:
    since: float
    owner: _Owner | None = None
    is_ours: bool = False
    is_foreign: bool = False
    """Whether it is known that it will never be ours."""
    is_reported: bool = False


class _Tables:
    """Ray's tables for one round. Each is read only if it is needed."""

    @cached_property
    def actors(self) -> list[Any]:
        return ray_internals.live_actor_rows()

    @cached_property
    def actor_at(self) -> dict[tuple[str, int], Any]:
        """By node and pid."""
        actors = {row.address.worker_id: row for row in self.actors}
        return {
            (row.worker_address.node_id.hex(), row.pid): actors[row.worker_address.worker_id]
            for row in ray_internals.worker_rows()
            if row.is_alive and row.worker_address.worker_id in actors
        }


_actors: dict[str, Watched] = {}
_contexts: list[Callable[[str], None] | None] = []
_running: list["_Watchdog"] = []
_lock = threading.Lock()


def watch(actor: Any, *, with_children: bool = False) -> Watched:
    """For as long as this handle lives. `with_children`, it is killed too if a process that it started freezes."""
    _actors[key := ray_internals.actor_id(actor)] = watched = Watched(with_children)
    weakref.finalize(actor, _actors.pop, key, None)
    return watched


@contextlib.contextmanager
def watching(warn: Callable[[str], None] | None = None) -> Iterator[None]:
    """Contexts share one watchdog. `warn` is told what has frozen, on another thread. Without any, that is logged."""
    with _lock:
        _contexts.append(warn)
        if not _running:
            _running.append(_Watchdog())
    try:
        yield
    finally:
        with _lock:
            _contexts.remove(warn)
            if not _contexts:
                _running.pop().stop()


def report(text: str) -> None:
    next(filter(None, _contexts), _log.warning)(text)


def stopped_s() -> float:
    """For how long, in all, some process of ours has been seen stopped."""
    return _Watchdog.stopped_s


def is_ray_stopped() -> bool:
    return any(each.ray_stopped_since is not None for each in _running)


class _Watchdog:
    stopped_s = 0.0

    def __init__(self) -> None:
        self._here: list[StoppedProcess] = []
        self._sightings: dict[str, dict[StoppedProcess, _Sighting]] = {}  # by node
        self._tasks: dict[str, tuple[Any, float]] = {}  # each node's open task, and when it is overdue
        self._other_nodes: set[str] = set()
        self._actor_nodes: dict[str, str | None] = {}  # None for an actor that has died
        self._unlisted: set[str] = set()  # actors that the table lacked when it was last read
        self._listed_at = self._read_at = self._looked_at = clock.now()
        self._has_stopped_actors = False
        self._node = self._job = ""
        self.ray_stopped_since: float | None = None
        self._is_over = threading.Event()
        self._threads = [
            threading.Thread(target=self._repeat, args=[work], name="watchdog", daemon=True)
            for work in (self._look_here, self._judge_all)  # only the second waits for Ray
        ]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._is_over.set()
        for thread in self._threads:
            thread.join(_ANSWER_S)

    def _repeat(self, work: Callable[[], None]) -> None:
        while not self._is_over.wait(_LOOK_S):
            with contextlib.suppress(ray.exceptions.RayError):  # a request that a suspension has made time out
                if ray.is_initialized():  # or a call would start a Ray
                    work()

    def _look_here(self) -> None:
        here, now = stopped_processes(), clock.now()
        private = [each for each in here if os.getpid() in each.ancestors]
        if not (servers := [each for each in private if each.name in RAY_SERVERS]):
            self.ray_stopped_since = None
        elif self.ray_stopped_since is None or any(each.is_traced for each in servers):
            self.ray_stopped_since = now
        elif now - self.ray_stopped_since >= _RAY_S and clock.is_frozen(self.ray_stopped_since):
            names = " and ".join(f"{each.name} (pid {each.pid})" for each in servers)
            report(f"Ray's {names} has frozen. It can't be replaced, so it is continued.")
            for each in set(private) - self._foreign(self._node):  # most likely they were suspended together
                send_signal(each, signal.SIGCONT)
            here, self.ray_stopped_since = [], None
        if servers or self._has_stopped_actors:
            _Watchdog.stopped_s += now - self._looked_at
        self._here, self._looked_at = here, now

    def _judge_all(self) -> None:
        if self.ray_stopped_since is not None:
            self._sightings = {
                node: {process: each for process, each in its.items() if each.is_foreign}
                for node, its in self._sightings.items()
            }
            return
        context = ray.get_runtime_context()
        self._node, self._job = context.get_node_id(), context.get_job_id()
        self._tables = _Tables()
        self._judge(self._node, self._here)
        if clock.now() - self._listed_at >= max(_PLACING_S, self._task_s):
            self._other_nodes, self._listed_at = self._nodes_with_actors() - {self._node}, clock.now()
        tasks = [task for task, _ in self._tasks.values()]
        ended = set(ray.wait(tasks, num_returns=len(tasks), timeout=0)[0] if tasks else ())
        for node in self._other_nodes | self._tasks.keys():
            self._look_at(node, ended)
        sightings = [each for its in self._sightings.values() for each in its.values()]
        self._has_stopped_actors = any(each.is_ours for each in sightings)
        stopped = {id(each.owner.watched) for each in sightings if each.owner}
        for watched in list(_actors.values()):
            watched.is_stopped = id(watched) in stopped

    @property
    def _task_s(self) -> float:
        return len(self._other_nodes) / _TASKS_PER_S

    def _foreign(self, node: str) -> set[StoppedProcess]:
        return {process for process, each in self._sightings.get(node, {}).items() if each.is_foreign}

    def _nodes_with_actors(self) -> set[str]:
        ours = set(_actors.copy())
        if ours - self._actor_nodes.keys() or clock.now() - self._read_at >= _RELISTING_S:
            listed = {row.actor_id.hex(): row.address.node_id.hex() for row in self._tables.actors}
            unlisted = ours - listed.keys()  # for the first time, it may be one that Ray has yet to register
            self._actor_nodes = {key: listed[key] for key in ours if listed.get(key)}
            self._actor_nodes |= dict.fromkeys(unlisted & self._unlisted)
            self._unlisted, self._read_at = unlisted, clock.now()
        return {node for key in ours if (node := self._actor_nodes.get(key))}

    def _look_at(self, node: str, ended: set[Any]) -> None:
        if node in self._tasks:
            task, overdue_at = self._tasks[node]
            if task in ended:
                try:
                    self._judge(node, ray.get(task))
                except ray.exceptions.RayError:  # the node has left, or drains
                    self._other_nodes.discard(node)
            elif clock.now() < overdue_at:
                return
            else:
                ray.cancel(task)
            del self._tasks[node]
        if node in self._other_nodes:
            task_s = 0 if self._sightings.get(node, {}).keys() - (known := self._foreign(node)) else self._task_s
            self._tasks[node] = _run_on(node, wait_for_stopped, task_s, known), clock.now() + task_s + _ANSWER_S
        else:
            self._sightings.pop(node, None)

    def _judge(self, node: str, stopped: list[StoppedProcess]) -> None:
        before = self._sightings.get(node, {})
        self._sightings[node] = sightings = {each: before.get(each) or _Sighting(clock.now()) for each in stopped}
        for process, sighting in sightings.items():
            is_due = clock.is_frozen(sighting.since) and not (process.is_traced or sighting.is_foreign)
            if process not in before or (is_due and not sighting.owner):  # an idle worker may have got an actor since
                self._identify(node, process, sighting)
            if is_due and sighting.is_ours:
                self._end_freeze(node, process, sighting)
            if is_due:
                sighting.since = clock.now()

    def _identify(self, node: str, process: StoppedProcess, sighting: _Sighting) -> None:
        actor_at = self._tables.actor_at
        if (
            pid := next((each for each in (process.pid, *process.ancestors) if (node, each) in actor_at), None)
        ) is None:
            is_private = node == self._node and os.getpid() in process.ancestors
            sighting.is_ours = process.node == node and (is_private or process.job == self._job)
            may_become_ours = process.node == node and process.job in (None, ray.JobID.nil().hex())
            sighting.is_foreign = not (sighting.is_ours or may_become_ours)
            return
        actor = actor_at[node, pid]
        if (watched := _actors.get(actor.actor_id.hex())) and (pid == process.pid or watched.with_children):
            sighting.owner = _Owner(f"ray::{actor.class_name}", pid, watched)
        sighting.is_ours = sighting.owner is not None or (watched is not None and process.is_supervisor)
        sighting.is_foreign = not sighting.is_ours

    def _end_freeze(self, node: str, process: StoppedProcess, sighting: _Sighting) -> None:
        owner = sighting.owner
        if not sighting.is_reported:  # a list of stopped processes may be from before the signal
            sighting.is_reported = True
            report(_describe_freeze(process, owner, "" if node == self._node else f" on node {node[:8]}"))
        if owner:
            owner.watched.has_frozen = True
        arguments = (process, signal.SIGKILL, owner.pid) if owner else (process, signal.SIGCONT, None)
        if node == self._node:
            send_signal(*arguments)
        else:
            ray.wait([_run_on(node, send_signal, *arguments)], timeout=_ANSWER_S)


def _describe_freeze(process: StoppedProcess, owner: _Owner | None, where: str) -> str:
    place = f"pid {process.pid}{where}"
    if owner is None:
        return f"{process.name} ({place}) has frozen. It can't be replaced, so it is continued."
    if owner.pid == process.pid:
        return f"{owner.name} ({place}) has frozen, and is killed."
    return f"{process.name} ({place}) has frozen, and is killed with {owner.name}, which has started it."


def _run_on(node: str, function: Callable[..., Any], *arguments: Any) -> Any:
    return _remote(function).options(scheduling_strategy=on_node(node)).remote(*arguments)


@cache
def _remote(function: Callable[..., Any]) -> Any:
    return ray.remote(num_cpus=0, max_retries=0)(function)
