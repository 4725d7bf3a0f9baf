"""What happens when workflows, runners and models fail, on real runners."""

import asyncio
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import ray

from tests.rollout.scripted import Dummy, Plain, Scripted, pids, run, scripted, started, until_called
from tests.waiting import is_gone, until_async
from tidemill import Experience, Task, TidemillError, Workflow

pytestmark = pytest.mark.slow


def endings(statuses):
    return [(status.ok, status.attempts) for status in statuses]


async def until_gone(*logs):
    await until_async(lambda: all(is_gone(pid) for log in logs for pid in pids(log)))


async def test_only_the_failed_run_is_tried_again_and_a_last_failure_has_its_traceback(model, tmp_path):
    faults = ["raise", "exit", "exit in a subtask", "nothing"]
    async with started(model, max_retry_times=1) as scheduler:
        tasks = [scripted(tmp_path / fault, fault, repeats=8) for fault in faults]
        tasks += [scripted(tmp_path / "plain", "exit", Plain, repeats=8)]
        tasks += [scripted(tmp_path / "failing", fault, always=True) for fault in ("raise", "unpicklable")]
        (*mended, failed, unpicklable), experiences = await run(scheduler, *tasks)
        assert scheduler.replaced_runners == 0
    assert endings(mended) == [(True, 2)] * 5
    assert [len(pids(tmp_path / name)) for name in [*faults, "plain"]] == [9] * 5
    assert len({each.eid.rid for each in experiences}) == len(experiences) == 40
    assert endings([failed, unpicklable]) == [(False, 2)] * 2
    assert 'raise ValueError("as scripted")' in failed.message
    assert "can't be pickled" in unpicklable.message


async def test_of_a_workflow_that_repeats_itself_only_the_failed_piece_runs_again(model, tmp_path):
    class Repeating(Scripted):
        can_repeat = True

        async def run_async(self):
            (one,) = await super().run_async()
            runs = range(self.run_id_base, self.run_id_base + self.repeat_times)
            return [Experience(tokens=one.tokens, eid=type(one.eid)(run=run)) for run in runs]

    async with started(model, max_repeat_times_per_runner=2) as scheduler:
        statuses, experiences = await run(scheduler, scripted(tmp_path / "log", "raise", Repeating, repeats=8))
    assert (endings(statuses), len(pids(tmp_path / "log"))) == ([(True, 2)], 5)
    assert [each.eid.run for each in experiences] == list(range(8))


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


async def test_a_task_that_is_late_because_another_blocked_the_loop_for_a_while_is_not_charged(model, tmp_path):
    class Blocking(Scripted):
        async def run_async(self):
            await asyncio.sleep(0.1)
            time.sleep(1.5)
            return self.act(None)

    async with started(model, max_timeout=1, max_retry_times=0) as scheduler:
        statuses, _ = await run(scheduler, Task(Blocking), scripted(tmp_path / "log", "wait"))
    assert endings(statuses) == [(False, 1), (True, 1)]


async def test_threads_are_not_scarce_and_one_that_hangs_past_the_limit_costs_its_runner(model):
    class Threaded(Scripted):
        async def run_async(self):
            Threaded.barrier = getattr(Threaded, "barrier", None) or threading.Barrier(100)
            await asyncio.to_thread(Threaded.barrier.wait)
            return self.act(None)

    async with started(model, max_timeout=3, max_retry_times=0) as scheduler:
        (together,), _ = await run(scheduler, Task(Threaded, repeat_times=100))
        (hung,), _ = await run(scheduler, Task(Threaded))
        assert (together.ok, hung.timeouts, scheduler.replaced_runners) == (True, 1, 1)


IMPORTS = """
import os, time
from tests.rollout.scripted import Plain
if os.getpid() != {driver}:
    {in_a_runner}
"""


async def test_an_import_is_not_on_the_clock_and_one_that_kills_its_runner_fails_alone(model, tmp_path):
    for name, code in {"slow": "time.sleep(2)", "fatal": "os._exit(1)"}.items():
        (tmp_path / f"{name}.py").write_text(IMPORTS.format(driver=os.getpid(), in_a_runner=code))
    async with started(model, max_timeout=1, max_retry_times=0) as scheduler:
        tasks = [Task(f"{tmp_path}/slow.py:Plain"), Task(f"{tmp_path}/fatal.py:Plain"), Task(Plain)]
        assert [status.ok for status in (await run(scheduler, *tasks))[0]] == [True, False, True]


async def test_a_plain_run_that_never_returns_is_killed_and_its_requests_are_cancelled(model, tmp_path):
    async with started(model, max_timeout=3, max_retry_times=0) as scheduler:
        (hung, next_one), _ = await run(scheduler, scripted(tmp_path / "log", "ask", Plain, children=True), Task(Plain))
        await until_gone(tmp_path / "log", tmp_path / "log.children")
    assert 'self.model.generate("/never")' in hung.message
    assert next_one.ok
    assert await model.get_in_progress.remote() == 0


async def test_an_async_attempt_that_times_out_is_cancelled_before_its_retry_and_a_late_answer_is_dropped(
    model, tmp_path
):
    class Checking(Scripted):
        async def run_async(self):
            requests = await model.get_in_progress.remote()
            (experience,) = await super().run_async()
            experience.info["requests"] = requests
            return [experience]

    # One at a time, so that a timer which a busy machine delays can't be put down to another task.
    async with started(model, max_timeout=1, max_retry_times=1, max_concurrent_tasks=1) as scheduler:
        tasks = [scripted(tmp_path / "asks", "ask", Checking), scripted(tmp_path / "late", "answer late")]
        statuses, (asked, late) = await run(scheduler, *tasks, scripted(tmp_path / "hangs", "wait", always=True))
        assert scheduler.replaced_runners == 0
    assert [(each.ok, each.attempts, each.timeouts) for each in statuses] == [(True, 2, 1), (True, 2, 1), (False, 2, 2)]
    assert (tmp_path / "asks.cancelled").exists()
    assert (asked.info["requests"], late.info["action"]) == (0, None)
    assert "await asyncio.Event().wait()" in statuses[2].message


@pytest.mark.parametrize("fault", ["os._exit", "sigkill", "sigterm"])
async def test_a_task_whose_runner_dies_is_retried_on_a_live_one(model, tmp_path, fault):
    async with started(model) as scheduler:
        statuses, _ = await run(scheduler, scripted(tmp_path / "log", fault, Plain, children=True), Task(Plain))
        await until_gone(tmp_path / "log.children")
    await until_gone(tmp_path / "log")
    assert endings(statuses) == [(True, 2), (True, 1)]
    assert len(set(pids(tmp_path / "log"))) == 2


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
    soak = Path(__file__).parents[2] / "tests/stress/soak.py"
    arguments = ["--tasks", "1000", "--runners", "2", "--kill-every", "3", "--json"]
    finished = subprocess.run([sys.executable, soak, *arguments], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    figures = json.loads(finished.stdout.splitlines()[-1])
    assert figures["succeeded"] + figures["failed"] == 1000
    assert min(figures["kills"], figures["timeouts"], figures["interruptions"], figures["failed"]) > 0
