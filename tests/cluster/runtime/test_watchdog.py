"""Which stopped processes the watchdog kills, continues and leaves alone."""

import contextlib
import ctypes
import os
import signal
import subprocess
from types import SimpleNamespace

import psutil
import pytest
import ray

from tests.waiting import is_gone, unavailable, until
from tidemill.cluster.runtime import ray_internals, watchdog
from tidemill.cluster.runtime.stopped import is_stopped
from tidemill.core.process import clock

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_cluster")]


@ray.remote(num_cpus=0)
class Actor:
    def __init__(self, freezes=False):
        if freezes:
            os.kill(os.getpid(), signal.SIGSTOP)

    def pid(self):
        return os.getpid()

    def child(self):
        self.process = subprocess.Popen(["sleep", "600"])
        return self.process.pid

    def hold_the_gil(self):
        ctypes.PyDLL(None).sleep(600)


@pytest.fixture
def said(monkeypatch):
    monkeypatch.setattr(clock, "FROZEN_S", 0.3)
    monkeypatch.setattr(clock, "WAKING_S", 0.3)
    monkeypatch.setattr(watchdog, "_LOOK_S", 0.1)
    lines = []
    with watchdog.watching(lines.append):
        yield lines


def freeze(call):
    (process := psutil.Process(ray.get(call))).suspend()
    return process


def test_only_our_frozen_actors_are_killed_also_as_they_start_and_for_a_frozen_server(said):
    actors = frozen, serving, runner, busy, users = [Actor.remote() for _ in range(5)]
    actors.append(starting := Actor.remote(freezes=True))
    watched = [
        watchdog.watch(each, with_children=each is serving) for each in (frozen, serving, starting, runner, busy)
    ]
    ray.get(busy.pid.remote())
    busy.hold_the_gil.remote()
    spared = [freeze(users.pid.remote()), freeze(runner.child.remote())]
    try:
        doomed = [freeze(frozen.pid.remote()), freeze(serving.child.remote())]
        for actor in (frozen, serving, starting):
            with pytest.raises(ray.exceptions.RayActorError):
                ray.get(actor.hold_the_gil.remote())
        until(lambda: all(is_gone(each.pid) for each in doomed))
        assert [each.has_frozen for each in watched] == [True, True, True, False, False]
        assert all(map(is_stopped, spared)) and len(said) == 3
        assert f"ray::Actor (pid {doomed[0].pid}) has frozen, and is killed." in said
        assert f"sleep (pid {doomed[1].pid}) has frozen, and is killed with ray::Actor, which has started it." in said
    finally:
        for process in spared:
            process.kill()
        for actor in actors:
            ray.kill(actor)


def test_the_frozen_servers_of_a_private_ray_are_continued_with_all_that_stopped_with_them(said, monkeypatch):
    monkeypatch.setattr(watchdog, "_RAY_S", 1)
    processes = psutil.Process().children(recursive=True)
    watched = watchdog.watch(actor := Actor.remote())
    pid = ray.get(actor.pid.remote())
    stopped = [each for each in processes if is_named(each, "gcs_server", "raylet")] + [psutil.Process(pid)]
    try:
        for process in stopped:
            process.suspend()
        until(lambda: said and not any(map(is_stopped, stopped)))
    finally:
        for process in stopped:
            process.resume()
    assert "gcs_server (pid" in said[0] and "raylet (pid" in said[0]
    assert ray.get(actor.pid.remote()) == pid and not watched.has_frozen


def test_a_traced_actor_is_only_held_up_and_no_table_is_read_twice_for_a_users_process(said, monkeypatch):
    seize, interrupt, detach = 0x4206, 0x4207, 17
    traced, users = actors = Actor.remote(), Actor.remote()
    watched = watchdog.watch(traced)
    pid, *_ = ray.get([actor.pid.remote() for actor in actors])
    reads, read = [], ray_internals.worker_rows
    monkeypatch.setattr(ray_internals, "worker_rows", lambda: reads.append(1) or read())
    spared, ptrace = freeze(users.pid.remote()), ctypes.CDLL(None).ptrace
    try:
        if ptrace(seize, pid, None, None) or ptrace(interrupt, pid, None, None):
            unavailable("This system doesn't allow ptrace.")
        until(lambda: watched.is_stopped)
        before, held_up_s = len(reads), watchdog.stopped_s()
        until(lambda: watchdog.stopped_s() > held_up_s + 4 * clock.FROZEN_S)
        assert not said and not watched.has_frozen and len(reads) <= before + 1
    finally:
        ptrace(detach, pid, None, None)
        spared.kill()
        for actor in actors:
            ray.kill(actor)


def test_a_thousand_nodes_cost_few_readings_and_tasks(monkeypatch):
    keys, reads = [number.to_bytes(4) for number in range(1000)], []
    rows = [SimpleNamespace(actor_id=key, address=SimpleNamespace(node_id=key)) for key in keys]
    (dog := watchdog._Watchdog()).stop()
    monkeypatch.setattr(watchdog, "_actors", {key.hex(): watchdog.Watched(False) for key in [*keys, b"dead"]})
    monkeypatch.setattr(ray_internals, "live_actor_rows", lambda: reads.append(1) or rows)
    for _ in range(5):
        dog._tables = watchdog._Tables()
        dog._other_nodes = dog._nodes_with_actors()
    assert (len(dog._other_nodes), len(reads), dog._task_s) == (1000, 2, 20)


def is_named(process, *names):
    with contextlib.suppress(psutil.Error):
        return process.name() in names and not is_gone(process.pid)
