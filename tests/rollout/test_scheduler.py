import asyncio
import os
import sys
import threading
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
import ray
import torch

from tests.waiting import is_gone, until_async
from tidemill import (
    EID,
    WORKFLOWS,
    Experience,
    InferenceModel,
    Scheduler,
    SchedulerConfig,
    Task,
    TidemillError,
    Workflow,
    store,
)

pytestmark = pytest.mark.usefixtures("ray_cluster")


class Idle(InferenceModel):
    def get_model_version(self):
        return 7


@WORKFLOWS.register_module("scripted")
class Scripted(Workflow):
    """Its first call does what the task's `first` says. Every call is logged, with its process."""

    is_async = True

    def answer(self):
        facts = {"version": self.model.model_version, "transformers": "transformers" in sys.modules}
        return [Experience(tokens=torch.tensor([1, 2]), logprobs=torch.zeros(1), info=facts, metrics={"n": 2})]

    def action(self):
        if "log" not in self.task.raw_task:
            return None
        log = Path(self.task.raw_task["log"])
        is_first = not log.exists()
        with log.open("a") as file:
            print(os.getpid(), file=file)
        action = self.task.raw_task["first"] if is_first or self.task.raw_task.get("always") else None
        if action == "raise":
            raise ValueError("as scripted")
        if action == "exit":
            sys.exit()
        if action == "die":
            os._exit(1)
        if action == "block":
            threading.Event().wait()
        return action

    async def run_async(self):
        if (action := self.action()) == "wait":
            try:
                await asyncio.Event().wait()
            finally:
                Path(self.task.raw_task["log"]).with_suffix(".cancelled").touch()
        return [] if action == "nothing" else self.answer()


class Plain(Scripted):
    is_async = False

    def run(self):
        self.action()
        return self.answer()


class Repeating(Workflow):
    can_repeat = can_reset = True
    uses = 1

    def reset(self, task):
        self.uses += 1

    def run(self):
        runs = range(self.run_id_base, self.run_id_base + self.repeat_times)
        return [
            Experience(tokens=[1], eid=EID(run=run, step=step), metrics={"step": step}, info={"uses": self.uses})
            for run in runs
            for step in range(run + 1)
        ]


@pytest.fixture(scope="module")
def model(ray_cluster):
    return ray.remote(num_cpus=0)(Idle).remote()


@asynccontextmanager
async def started(model, address=None, **options):
    scheduler = Scheduler(SchedulerConfig(**options), [model], store=address)
    await scheduler.start()
    try:
        yield scheduler
    finally:
        await scheduler.stop()


def scripted(log, first, workflow=Scripted, repeats=1, **more):
    return Task(workflow, {"log": str(log), "first": first, **more}, repeat_times=repeats)


def pids(log):
    return [int(line) for line in log.read_text().split()] if log.exists() else []


async def test_results_come_once_in_order_with_ids_that_are_unique(model):
    async with started(model, runner_per_model=2, max_repeat_times_per_runner=2) as scheduler:
        task = Task("scripted", repeat_times=3)
        scheduler.schedule([task, task], 0)
        scheduler.schedule([task], 0)
        scheduler.schedule([Task(Plain, is_eval=True)], "0/eval")
        await scheduler.wait_all()

        statuses, experiences = await scheduler.get_results(0)
        assert [(each.ok, each.completed_runs, each.metrics) for each in statuses] == [(True, 3, [{"n": 2}])] * 3
        assert [each.eid.rid for each in experiences] == [f"0/{task}/{run}" for task in range(3) for run in range(3)]
        assert experiences[0].info == {"version": 7, "transformers": False}
        assert task == Task("scripted", repeat_times=3)
        assert (await scheduler.get_results(0), scheduler.has_step(0)) == (([], []), False)

        (status,), experiences = await scheduler.get_results("0/eval")
        assert (status.ok, experiences) == (True, [])


async def test_a_workflow_may_repeat_itself_and_be_kept(model):
    async with started(model, max_repeat_times_per_runner=2) as scheduler:
        scheduler.schedule([Task(Repeating, repeat_times=3)], 0)
        (status,), experiences = await scheduler.get_results(0)
    assert [(each.eid.run, each.info["uses"]) for each in experiences if not each.eid.step] == [(0, 1), (1, 1), (2, 2)]
    assert status.metrics == [{"step": pytest.approx((0 + 0.5 + 1) / 3)}]


async def test_only_the_failed_run_is_tried_again_and_a_last_failure_has_its_traceback(model, tmp_path):
    async with started(model, max_retry_times=1) as scheduler:
        faults = ["raise", "exit", "nothing"]
        scheduler.schedule([scripted(tmp_path / fault, fault, repeats=4) for fault in faults], 0)
        scheduler.schedule([scripted(tmp_path / "always", "raise", always=True)], 0)
        (*mended, failed), experiences = await scheduler.get_results(0)
    assert [(status.ok, status.attempts) for status in mended] == [(True, 2)] * 3
    assert [len(pids(tmp_path / fault)) for fault in faults] == [5] * 3
    assert len({each.eid.rid for each in experiences}) == len(experiences) == 12
    assert (failed.ok, failed.attempts) == (False, 2)
    assert 'raise ValueError("as scripted")' in failed.message


@pytest.mark.parametrize(("fault", "workflow"), [("die", Scripted), ("block", Scripted), ("block", Plain)])
async def test_a_dead_or_stuck_runner_is_replaced_and_no_task_is_lost(model, tmp_path, fault, workflow):
    async with started(model, max_timeout=3) as scheduler:
        scheduler.schedule([scripted(tmp_path / "log", fault, workflow), Task(Scripted)], 0)
        statuses, experiences = await scheduler.get_results(0)
    assert ([status.ok for status in statuses], len(experiences)) == ([True, True], 2)
    first, second = pids(tmp_path / "log")
    assert first != second
    await until_async(lambda: is_gone(first) and is_gone(second))


async def test_an_async_attempt_that_times_out_is_cancelled_and_its_runner_kept(model, tmp_path):
    async with started(model, max_timeout=1) as scheduler:
        scheduler.schedule([scripted(tmp_path / "log", "wait")], 0)
        (status,), _ = await scheduler.get_results(0)
    assert (status.ok, status.attempts) == (True, 2)
    assert (tmp_path / "log.cancelled").exists()
    assert len(set(pids(tmp_path / "log"))) == 1


async def test_unfinished_tasks_go_on_or_are_cancelled_as_asked(model, tmp_path):
    async with started(model) as scheduler:
        scheduler.schedule([scripted(tmp_path / "a", "wait"), Task(Scripted)], 0)
        statuses, _ = await scheduler.get_results(0, min_num=1, clear_timeout_tasks=False)
        assert ([status.task for status in statuses], len(scheduler.running_tasks)) == ([1], 1)
        await until_async((tmp_path / "a").exists)
        assert await scheduler.get_results(0, timeout=0) == ([], [])
        await until_async((tmp_path / "a.cancelled").exists)
        assert not scheduler.has_step(0)

        scheduler.schedule([scripted(tmp_path / "b", "block", Plain)], 1)
        (stuck,) = await until_async(lambda: pids(tmp_path / "b"))
        with pytest.raises(TimeoutError):
            await scheduler.wait_all(timeout=0.05)
        assert not scheduler.running_tasks and not scheduler.pending_tasks
        await until_async(lambda: is_gone(stuck))


async def test_with_a_store_only_statuses_come_back_and_name_the_accepted_rows(model, tmp_path):
    with store.serve() as server, store.connect(server.address) as client:
        async with started(model, server.address) as scheduler:
            scheduler.schedule([scripted(tmp_path / "log", "raise", repeats=3), Task(Repeating)], 5)
            (status, untrainable), experiences = await scheduler.get_results(5)
        assert experiences == []
        assert sorted(client.get_columns(status.rows)["run"]) == [0, 1, 2]
    assert (untrainable.ok, len(untrainable.rows)) == (False, 0)
    assert "logprobs" in untrainable.message


async def test_start_says_which_resource_is_lacking(model):
    with pytest.raises(TidemillError, match="need 2 of sandbox, and the cluster has 0"):
        await Scheduler(SchedulerConfig(runner_per_model=2, runner_resources={"sandbox": 1}), [model]).start()
