"""Runners on a cluster that they share: one CPU, two pretended GPUs and a custom resource."""

import asyncio
import json
import os
import subprocess
import sys
import threading
import time

import pytest
import ray

from tests.rollout.scripted import Dummy, Scripted, pids, run, started, wait_for
from tests.waiting import is_gone, until, until_async
from tidemill import Experience, Scheduler, SchedulerConfig, Task, TidemillError, Workflow

pytestmark = pytest.mark.slow

TOTALS = {"CPU": 1, "GPU": 2, "sandbox": 3}


@pytest.fixture(scope="module")
def ray_settings(no_ray):
    return {"RAY_OVERRIDE_RESOURCES": json.dumps(TOTALS)}


def available():
    return {name: round(ray.available_resources().get(name, 0), 4) for name in TOTALS}


async def test_fractions_are_held_and_all_come_back(ray_cluster):
    engine = ray.remote(num_cpus=0.1, num_gpus=0.57)(Dummy).remote()
    resources = {"CPU": 0.25, "GPU": 0.1, "sandbox": 1.5}
    scheduler = Scheduler(SchedulerConfig(runner_per_model=2, runner_resources=resources), [engine])
    for _ in range(2):  # at once again, though Ray has yet to show the resources as free
        await scheduler.start()
        await until_async(lambda: available() == pytest.approx({"CPU": 0.4, "GPU": 1.23, "sandbox": 0}, abs=2e-4))
        await scheduler.stop()
    ray.kill(engine)
    await until_async(lambda: available() == TOTALS)


@pytest.mark.parametrize(
    ("resources", "message"),
    [
        ({"browser": 1}, "3 runners need 3 of browser, and the cluster has 0"),
        ({"CPU": 0.1, "sandbox": 2}, "need 6 of sandbox, and the cluster has 3, with room for 1"),
        ({"GPU": 0.6}, "need 1.8 of GPU, and the cluster has 2, with room for 2"),
        ({"sandbox": 1}, "need 3 of sandbox, and others hold all but 2"),
        ({"CPU": 0.00001}, "at least 0.0001"),
    ],
)
async def test_start_says_which_resource_is_lacking(model, resources, message):
    other = ray.remote(num_cpus=0, resources={"sandbox": 1})(Dummy).remote()
    await other.get_model_version.remote()
    await until_async(lambda: available()["sandbox"] == 2)
    with pytest.raises(TidemillError, match=message):
        await Scheduler(SchedulerConfig(runner_per_model=3, runner_resources=resources), [model]).start()
    ray.kill(other)
    await until_async(lambda: available() == TOTALS)


async def test_a_runner_is_given_only_so_many_tasks(model):
    async with started(model, max_tasks_per_runner=3, runner_resources={"sandbox": 3}) as scheduler:
        statuses, experiences = await run(scheduler, *[Task(Scripted)] * 7)
        assert [(status.ok, status.attempts, status.interruptions) for status in statuses] == [(True, 1, 0)] * 7
        first, second, third = dict.fromkeys(each.info["pid"] for each in experiences)
        assert [each.info["pid"] for each in experiences] == [first] * 3 + [second] * 3 + [third]
        await until_async(lambda: is_gone(first) and is_gone(second))


@ray.remote(num_cpus=0)
def once_open(gate, value, lasting_s=0):
    until(gate.exists)
    time.sleep(lasting_s)
    gate.with_name(value).touch()
    return value


@pytest.mark.parametrize("work", ["coroutine", "thread", "ray task", "result"])
async def test_an_exhausted_runner_finishes_its_background_work_and_what_it_returned_stays_readable(
    model, tmp_path, monkeypatch, work
):
    # Long enough however slowly the next runner starts.
    monkeypatch.setattr("tidemill.rollout.scheduler.runner_handle._RETIREMENT_S", 120)
    gate, done = tmp_path / "gate", tmp_path / work

    class Leaving(Workflow):
        is_async = True

        async def later(self):
            await wait_for(gate.exists)
            done.touch()

        async def run_async(self):
            info = {"pid": os.getpid(), "put": ray.put("x" * 10**6)}
            if work == "coroutine":
                Leaving.task = asyncio.create_task(self.later())
            elif work == "thread":
                threading.Thread(target=asyncio.run, args=[self.later()]).start()
            elif work == "ray task":
                once_open.remote(gate, work, lasting_s=8)  # an exiting actor that is killed lives for 5 s more
            else:
                info["result"] = once_open.remote(gate, work)
            return [Experience(tokens=[1], info=info)]

    async with started(model, max_tasks_per_runner=1) as scheduler:
        _, (left,) = await run(scheduler, Task(Leaving))
        _, (next_one,) = await run(scheduler, Task(Scripted))
        assert next_one.info["pid"] != left.info["pid"] and not is_gone(left.info["pid"])
        gate.touch()
        await until_async(lambda: is_gone(left.info["pid"]), timeout_s=60)
    assert done.exists()
    assert len(await left.info["put"]) == 10**6
    assert work != "result" or await left.info["result"] == work


@ray.remote
def descend(levels):
    return 1 + (ray.get(descend.remote(levels - 1)) if levels > 1 else 0)


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_thousand_workflows_of_nested_ray_tasks_finish_on_one_cpu(model, is_async):
    class Nesting(Workflow):
        def run(self):
            return [Experience(tokens=[ray.get(descend.remote(3))])]

        async def run_async(self):
            return [Experience(tokens=[await descend.remote(3)])]

    Nesting.is_async = is_async
    async with started(model) as scheduler:
        _, experiences = await run(scheduler, *[Task(Nesting)] * 1000)
    assert [each.tokens for each in experiences] == [[3]] * 1000


SCRIPT = """
import asyncio, os, sys, ray
from pathlib import Path
from tests.rollout.scripted import Dummy, Plain, scripted, until_called
from tidemill import Scheduler, SchedulerConfig

class FromTheScript(Plain):
    pass

async def main(log):
    scheduler = Scheduler(SchedulerConfig(), [ray.remote(num_cpus=0)(Dummy).remote()])
    await scheduler.start()
    scheduler.schedule([scripted(log, "block", FromTheScript, children=True)], 0)
    await until_called(log)
    ray.shutdown()

ray.init(sys.argv[1])
asyncio.run(main(Path(sys.argv[2])))
print("shut down", flush=True)
sys.stdin.read()
"""


def test_shutting_ray_down_without_stop_leaves_no_process(ray_cluster, tmp_path, pytestconfig):
    command = [sys.executable, "-c", SCRIPT, ray.get_runtime_context().gcs_address, tmp_path / "log"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=pytestconfig.rootpath, text=True, **pipes) as program:
        assert program.stdout.readline() == "shut down\n"
        processes = pids(tmp_path / "log") + pids(tmp_path / "log.children")
        assert len(processes) == 3
        until(lambda: all(map(is_gone, processes)))
    assert program.returncode == 0
