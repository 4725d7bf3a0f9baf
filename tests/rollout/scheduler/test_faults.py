"""What the scheduler does when runners hang or die and when models die, on real runners."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest
import ray

from tests.rollout.scripted import (
    Dummy,
    Plain,
    Scripted,
    endings,
    pids,
    run,
    scripted,
    started,
    until_called,
    until_gone,
)
from tests.store.processes import units_of
from tests.waiting import until_async
from tidemill import SchedulerConfig, Task, TidemillError, Workflow, store
from tidemill.rollout.scheduler.elastic import ElasticScheduler
from tidemill.rollout.scheduler.time_limit import TimeLimit
from tidemill.run.actors import run_store as run_stores
from tidemill.store.config import StoreConfig

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("fault", "where"), [("block", "threading.Event().wait()"), ("refuse to end", ""), ("hold the GIL", "")]
)
async def test_a_stuck_runner_is_killed_with_its_children_and_only_the_culprit_is_charged(
    model, tmp_path, fault, where
):
    class Bystander(Scripted):
        async def run_async(self):
            if self.begin():  # its first call outlasts the runner, in whatever way that ends
                await Scripted(task=scripted(tmp_path / "inner", "refuse to end"), model=None).run_async()
            return self.act(None)

    async with started(model, max_timeout=3, max_retry_times=0) as scheduler:
        scheduler.schedule([scripted(tmp_path / "culprit", fault, always=True, children=True, gate=tmp_path / "go")], 0)
        await until_async(lambda: scheduler.waiting_for()[0]["seconds"] > 0.6)  # so that the culprit is overdue first
        scheduler.schedule([scripted(tmp_path / "bystander", "outlast", Bystander)], 0)
        await until_called(tmp_path / "bystander")
        (tmp_path / "go").touch()
        (culprit, bystander), _ = await scheduler.get_results(0)
        await until_gone(tmp_path / "culprit", tmp_path / "culprit.children")
    assert endings([culprit, bystander]) == [(False, 1), (True, 1)]
    assert (culprit.timeouts, bystander.timeouts, bystander.interruptions) == (1, 0, 1)
    assert "timed out after 3 s" in culprit.message and where in culprit.message
    # A runner that can't answer can't say who is to blame, so the culprit has to show itself alone.
    assert len(pids(tmp_path / "culprit")) == (2 if fault == "hold the GIL" else 1)


@pytest.mark.parametrize("fault", ["os._exit", "sigkill", "sigterm"])
async def test_a_task_whose_runner_dies_is_retried_on_a_live_one(model, tmp_path, fault):
    async with started(model) as scheduler:
        statuses, _ = await run(scheduler, scripted(tmp_path / "log", fault, Plain, children=True), Task(Plain))
        await until_gone(tmp_path / "log.children")
    await until_gone(tmp_path / "log")
    assert endings(statuses) == [(True, 2), (True, 1)]
    assert len(set(pids(tmp_path / "log"))) == 2


async def test_a_runner_that_is_frozen_past_its_attempts_limit_is_replaced_for_free(model, tmp_path, caplog):
    async with started(model, max_retry_times=0) as scheduler:
        await run(scheduler, Task(Plain))  # so that nothing is left to import
        usual, scheduler._queue.limit = scheduler._queue.limit, TimeLimit(SchedulerConfig(max_timeout=1))
        scheduler.schedule([scripted(tmp_path / "log", "freeze", Plain)], 1)
        assert scheduler.waiting_for()[0]["limit"] == 1
        scheduler._queue.limit = usual  # for the attempt on the new runner
        (status,), _ = await scheduler.get_results(1)
    assert (status.ok, status.attempts, status.timeouts, status.interruptions) == (True, 1, 0, 1)
    assert f"ray::Runner (pid {pids(tmp_path / 'log')[0]}) has frozen" in caplog.text


async def test_a_store_that_a_runner_cannot_reach_is_replaced_only_if_it_is_broken(model, tmp_path, monkeypatch):
    class Writes(Scripted):
        async def run_async(self):
            (experience,) = await super().run_async()
            experience.prompt_length = 1
            return [experience]

    def cut_off(runner, address):
        runner._context.store = runner._context.store[0], store.connect(address)

    with store.serve() as gone:
        pass
    servers = []
    monkeypatch.setattr(run_stores, "serve", lambda **options: servers.append(store.serve(**options)) or servers[-1])
    monkeypatch.setattr(run_stores, "until_broken", lambda _: asyncio.Event().wait())  # so that only a probe can tell
    scheduler = ElasticScheduler(SchedulerConfig(max_retry_times=0), runners=1)
    run_store = run_stores.RunStore(StoreConfig(), scheduler.use_store, print)
    scheduler.probe_store_with(run_store.probe)
    scheduler.use_engines({"engine": model})
    await scheduler.start()
    try:
        await run_store.use(lambda _: run(scheduler, scripted(tmp_path / "first", workflow=Writes)))
        await scheduler._pool.ready[0].actor.__ray_call__.remote(cut_off, gone.address)
        (failed,), _ = await run_store.use(lambda _: run(scheduler, scripted(tmp_path / "cut off", workflow=Writes)))
        assert "can't reach the store, though the driver can" in failed.message and failed.interruptions == 4

        units_of(servers[0])[0].kill()
        scheduler.schedule([scripted(tmp_path / "log", workflow=Writes)], 1)
        with pytest.raises(store.UnavailableError):
            await run_store.use(lambda _: asyncio.Event().wait())
        assert (len(pids(tmp_path / "log")), len(scheduler.pending_tasks)) == (1, 1)
        await run_store.close()
        (status,), _ = await run_store.use(lambda _: scheduler.get_results(1))
    finally:
        await scheduler.stop()
        await run_store.close()
    assert (status.ok, status.attempts, status.interruptions, len(status.rows)) == (True, 1, 1, 1)


async def test_a_task_that_always_kills_its_runner_fails_alone(model, tmp_path):
    async with started(model, max_retry_times=0) as scheduler:
        bystanders = [tmp_path / f"bystander{number}" for number in range(4)]
        killer = scripted(tmp_path / "killer", "os._exit", always=True, gate=tmp_path / "go")
        scheduler.schedule([*(scripted(log, "wait") for log in bystanders[:2]), killer], 0)
        scheduler.schedule([scripted(log, "wait") for log in bystanders[2:]], 0)
        await until_called(*bystanders)
        (tmp_path / "go").touch()
        statuses, _ = await scheduler.get_results(0)
    assert endings(statuses) == [(True, 1), (True, 1), (False, 1), (True, 1), (True, 1)]
    assert "The runner died" in statuses[2].message
    assert [len(pids(log)) for log in bystanders] == [2] * 4


@pytest.mark.parametrize("workflow", [Plain, Scripted])
async def test_a_deadline_does_not_wait_for_the_replacement_of_a_hung_runner(model, tmp_path, workflow):
    async with started(model) as scheduler:
        scheduler.schedule([scripted(tmp_path / "log", "block", workflow)], 0)
        await until_called(tmp_path / "log")
        assert await scheduler.get_results(0, timeout=0.01) == ([], [])
        assert (scheduler.replaced_runners, len(scheduler.running_tasks)) == (0, 0)
        assert endings((await run(scheduler, Task(Scripted)))[0]) == [(True, 1)]
        await until_gone(tmp_path / "log")


class Asking(Workflow):
    is_async = True

    async def run_async(self):
        return await self.model.generate_async(str(self.task.raw_task["gate"]))


class AskingPlainly(Workflow):
    def run(self):
        return self.model.generate(str(self.task.raw_task["gate"]))


@pytest.mark.parametrize(("workflow", "in_progress"), [(Asking, 50), (AskingPlainly, 1)])
async def test_when_one_of_two_models_dies_no_task_fails(ray_cluster, tmp_path, workflow, in_progress):
    first, second = (ray.remote(num_cpus=0)(Dummy).remote(name) for name in ("first", "second"))
    async with started([first, second], max_retry_times=0) as scheduler:
        task = Task(workflow, {"gate": tmp_path / "gate"})
        scheduler.schedule([task] * 100, 0)
        await first.until_in_progress.remote(in_progress)
        ray.kill(first)
        await second.until_in_progress.remote(2 * in_progress)
        (tmp_path / "gate").touch()
        statuses, experiences = await scheduler.get_results(0)
        assert endings(statuses) == [(True, 1)] * 100
        assert {each.response_text for each in experiences} == {"second"}

        ray.kill(second)
        await until_async(lambda: is_dead(second))
        (status,), _ = await run(scheduler, task)
        assert "The model has died, and no other is left" in status.message
    with pytest.raises(TidemillError, match="The model has died"):
        await scheduler.start()


def is_dead(actor):
    try:
        ray.get(actor.get_model_version.remote())
    except ray.exceptions.RayActorError:
        return True
    return False


async def test_a_dynamic_limit_cuts_a_hung_task_short_and_recovers_when_all_grow_slower(model, tmp_path):
    dynamic = {"enable": True, "ratio": 3, "warmup_tasks": 4}
    async with started(model, max_timeout=60, max_retry_times=0, dynamic_timeout=dynamic) as scheduler:
        quick = Task(Scripted, {"seconds": 0.1})
        await run(scheduler, *[quick] * 3, *[Task(Scripted, is_eval=True)] * 4)
        assert scheduler.attempt_timeout == 60
        scheduler.schedule([scripted(tmp_path / "early", gate=tmp_path / "gate")], "early")
        await run(scheduler, quick)
        limit = scheduler.attempt_timeout
        assert limit == pytest.approx(3 * scheduler.total_running_time / 4)

        (hung,), _ = await run(scheduler, scripted(tmp_path / "hung", "wait"))
        assert f"timed out after {limit:.3g} s" in hung.message
        assert [each["limit"] for each in scheduler.waiting_for()] == [60]  # as it was when that one started
        scheduler.abort_batch("early")

        slower = [Task(Scripted, {"seconds": 2 * limit})] * 4
        assert [status.ok for status in (await run(scheduler, *slower))[0]] == [False] * 4
        assert [status.ok for status in (await run(scheduler, *slower))[0]] == [True] * 4


def test_a_small_soak():
    soak = Path(__file__).parents[2] / "stress/soak.py"
    arguments = ["--tasks", "200", "--runners", "2", "--kill-every", "3", "--json"]
    finished = subprocess.run([sys.executable, soak, *arguments], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    figures = json.loads(finished.stdout.splitlines()[-1])
    assert figures["succeeded"] + figures["failed"] == 200
    assert min(figures["kills"], figures["timeouts"], figures["interruptions"], figures["failed"]) > 0
