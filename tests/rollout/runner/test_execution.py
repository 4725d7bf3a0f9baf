"""What a runner makes of a workflow that raises, blocks or runs out of time."""

import asyncio
import os
import threading
import time

import pytest

from tests.rollout.scripted import (
    Plain,
    Scripted,
    endings,
    pids,
    run,
    scripted,
    started,
    until_gone,
)
from tidemill import Experience, Task

pytestmark = pytest.mark.slow


async def test_only_the_failed_rollout_is_tried_again_and_a_last_failure_has_its_traceback(model, tmp_path):
    faults = ["raise", "exit", "exit in an asyncio task", "nothing"]
    async with started(model, max_retry_times=1) as scheduler:
        tasks = [scripted(tmp_path / fault, fault, repeats=8) for fault in faults]
        tasks += [scripted(tmp_path / "plain", "exit", Plain, repeats=8)]
        tasks += [scripted(tmp_path / "failing", fault, always=True) for fault in ("raise", "unpicklable")]
        (*retried, failed, unpicklable), experiences = await run(scheduler, *tasks)
        assert scheduler.replaced_runners == 0
    assert endings(retried) == [(True, 2)] * 5
    assert [len(pids(tmp_path / name)) for name in [*faults, "plain"]] == [9] * 5
    assert len({each.eid.rid for each in experiences}) == len(experiences) == 40
    assert endings([failed, unpicklable]) == [(False, 2)] * 2
    assert 'raise ValueError("as scripted")' in failed.message
    assert "can't be pickled" in unpicklable.message


async def test_of_a_workflow_that_repeats_itself_only_the_failed_subtask_runs_again(model, tmp_path):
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


async def test_a_sync_workflow_that_never_returns_is_killed_and_its_requests_are_cancelled(model, tmp_path):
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
