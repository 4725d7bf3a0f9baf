"""The scheduler's calls, and what workflows may be, on real runners."""

import asyncio
import importlib.util
import sys
import threading

import numpy as np
import pytest
import pytest_asyncio
import ray
import torch

from tests.rollout.scripted import Dummy, Plain, Scripted, pids, run, scripted, started, until_called, wait_for
from tests.waiting import is_gone, until_async
from tidemill import EID, Experience, Scheduler, SchedulerConfig, Task, TidemillError, Workflow, store
from tidemill.rollout.scheduler.elastic import ElasticScheduler

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(loop_scope="module")
async def scheduler(shared):
    await wait_for(lambda: all(shared.get_key_state("terminate_time").values()))  # cancelled attempts have ended
    return shared


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared(model):
    """Starting runners takes seconds. Each test leaves it idle, with both runners alive."""
    options = {"runner_per_model": 2, "max_repeat_times_per_runner": 2, "runner_state_report_interval": 0.05}
    async with started(model, **options) as made:
        yield made
        assert made.replaced_runners == 0


class Repeating(Workflow):
    can_repeat = True

    def run(self):
        runs = range(self.run_id_base, self.run_id_base + self.repeat_times)
        return [
            Experience(
                tokens=[1],
                eid=EID(run=run, step=step),
                reward=float(run == 0),
                metrics={"step": step} | ({"late": torch.tensor(step)} if step else {}),
                info={"subtask": self.repeat_times},
            )
            for run in runs
            for step in range(run + 1)
        ]


async def test_two_calls_with_one_id_give_each_result_once_in_order_with_unique_ids(scheduler):
    task = Task("scripted", repeat_times=3)
    numbers = scheduler.schedule([task] * 4, 0) + scheduler.schedule([task] * 4, 0)
    statuses, experiences = await scheduler.get_results(0)

    assert [(each.task, each.ok, each.completed_runs) for each in statuses] == [(n, True, 3) for n in numbers]
    assert [each.eid.rid for each in experiences] == [f"0/{task}/{run}" for task in numbers for run in range(3)]
    assert len({each.eid.uid for each in experiences}) == 24
    assert len({each.info["pid"] for each in experiences}) == 2
    assert not experiences[0].info["transformers"]
    assert task == Task("scripted", repeat_times=3)
    assert (await scheduler.get_results(0), scheduler.has_step(0)) == (([], []), False)
    assert await scheduler.get_results("unknown", min_num=3) == ([], [])
    assert not scheduler.pending_tasks and not scheduler.running_tasks

    _, (again, *_) = await run(scheduler, task)
    assert again.eid.tid not in {each.eid.tid for each in experiences}


async def test_a_split_task_has_one_status_whose_metrics_are_means_over_turns_and_then_rollouts(scheduler):
    (status,), experiences = await run(scheduler, Task(Repeating, repeat_times=3))
    assert [(each.eid.run, each.info["subtask"]) for each in experiences if not each.eid.step] == [
        (0, 2),
        (1, 2),
        (2, 1),
    ]
    assert (status.completed_runs, status.total_runs) == (3, 3)
    assert status.metrics == [{"step": pytest.approx((0 + 0.5 + 1) / 3), "late": pytest.approx((1 + 1.5) / 2)}]


async def test_an_evaluation_gives_statistics_and_no_experiences_and_is_not_in_the_totals(scheduler):
    before = scheduler.total_completed_tasks, scheduler.total_running_time
    (status,), experiences = await run(scheduler, Task(Repeating, repeat_times=4, is_eval=True), batch="3/eval")
    assert experiences == []
    expected = {"reward/mean": 0.25, "reward/std": 3**0.5 / 4, "pass@1": 0.25, "pass@2": 0.5, "pass@4": 1}
    assert {name: status.metrics[0][name] for name in expected} == pytest.approx(expected)
    assert (scheduler.total_completed_tasks, scheduler.total_running_time) == before

    await run(scheduler, *[Task(Scripted, {"seconds": 0.1})] * 3)
    assert scheduler.total_completed_tasks == before[0] + 3
    assert scheduler.total_running_time >= before[1] + 0.3


async def test_unfinished_tasks_go_on_or_are_cancelled_as_asked(scheduler, tmp_path):
    tasks = [scripted(tmp_path / "a", "wait"), scripted(tmp_path / "b", gate=tmp_path / "gate"), Task(Scripted)]
    _, gated, quick = scheduler.schedule(tasks, 0)
    statuses, _ = await scheduler.get_results(0, min_num=1, clear_timeout_tasks=False)
    assert ([status.task for status in statuses], len(scheduler.running_tasks)) == ([quick], 2)

    (tmp_path / "gate").touch()
    await until_called(tmp_path / "a")
    statuses, _ = await scheduler.get_results(0, min_num=1)
    assert [status.task for status in statuses] == [gated]
    assert not scheduler.has_step(0) and not scheduler.running_tasks
    await until_async((tmp_path / "a.cancelled").exists)
    assert len((await run(scheduler, Task(Scripted)))[0]) == 1


async def test_a_timeout_bounds_the_call_and_min_num_is_never_more_than_there_are(scheduler, tmp_path):
    scheduler.schedule([scripted(tmp_path / "a", "wait")], 0)
    assert await scheduler.get_results(0, timeout=0.05) == ([], [])
    scheduler.schedule([Task(Scripted)], 0)
    assert len((await scheduler.get_results(0, min_num=5))[0]) == 1


async def test_calls_for_different_batches_overlap(scheduler, tmp_path):
    slow = asyncio.create_task(run(scheduler, scripted(tmp_path / "a", gate=tmp_path / "gate"), batch=1))
    assert len((await run(scheduler, Task(Scripted), batch=2))[0]) == 1
    assert scheduler.has_step(1) and not slow.done()
    (tmp_path / "gate").touch()
    assert len((await slow)[0]) == 1


async def test_wait_all_keeps_results_and_each_finished_task_restarts_its_clock(scheduler):
    scheduler.schedule([Task(Scripted, {"seconds": tenths / 10}) for tenths in range(0, 30, 2)], 0)
    await scheduler.wait_all(timeout=2)
    assert scheduler.has_step(0)
    assert len((await scheduler.get_results(0))[0]) == 15


async def test_wait_all_cancels_everything_on_expiry_and_says_what_it_waited_for(scheduler, tmp_path):
    (first,) = scheduler.schedule([scripted(tmp_path / "a", "wait")], 4)
    (second,) = scheduler.schedule([scripted(tmp_path / "b", "wait")], 5)
    await until_called(tmp_path / "a", tmp_path / "b")
    assert [(each["batch"], each["task"], [each["pid"]]) for each in scheduler.waiting_for()] == [
        (4, first, pids(tmp_path / "a")),
        (5, second, pids(tmp_path / "b")),
    ]
    with pytest.raises(TimeoutError, match=rf"task {first} of batch 4: .* \(pid {pids(tmp_path / 'a')[0]}\)"):
        await scheduler.wait_all(timeout=0.05)
    assert not (scheduler.has_step(4) or scheduler.has_step(5) or scheduler.running_tasks)
    await until_async(lambda: len(list(tmp_path.glob("*.cancelled"))) == 2)


async def test_aborting_a_batch_cancels_its_requests_in_the_engine(scheduler, model, tmp_path):
    scheduler.schedule([scripted(tmp_path / "a", "ask", repeats=3, always=True), Task(Scripted)], 0)
    await model.until_in_progress.remote(3)
    scheduler.abort_batch(0)
    assert not scheduler.has_step(0)
    await model.until_in_progress.remote(0)


class Reporting(Scripted):
    async def run_async(self):
        await self.model.set_workflow_state(self.task.workflow_args)
        return await super().run_async()


async def test_state_shows_each_runner_s_subtask_and_keeps_what_workflows_set(scheduler, model, tmp_path):
    scheduler.schedule([Task(Reporting, {"gate": tmp_path / "gate"}, {"turn": 1, "room": "hall"}, 4)], 0)
    await wait_for(lambda: scheduler.get_key_state("turn") == {0: 1, 1: 1})
    await model.set_version.remote(8)
    await wait_for(lambda: scheduler.get_key_state("model_version") == {0: 8, 1: 8})
    assert len(set(scheduler.get_key_state("workflow_id").values())) == 2
    assert scheduler.get_key_state("terminate_time") == {0: None, 1: None}

    (tmp_path / "gate").touch()
    await scheduler.get_results(0)
    await run(scheduler, Task(Reporting, workflow_args={"turn": 2}, repeat_times=4))
    state = scheduler.get_runner_state(1)
    assert state == scheduler.get_all_state()[1]
    assert (state["turn"], state["room"]) == (2, "hall")
    assert state["begin_time"] <= state["terminate_time"]

    (status,), _ = await run(scheduler, Task(Reporting, workflow_args={"turns": [1]}))
    assert "not 'turns' with a list" in status.message


async def test_classes_work_from_a_function_and_from_a_module_that_cannot_be_imported(scheduler, tmp_path, monkeypatch):
    def local(word):
        class Local(Workflow):
            def run(self):
                return [Experience(tokens=[1], response_text=word)]

        return Task(Local)

    (tmp_path / "cell.py").write_text(
        "from tidemill import *\nWORD = 'cell'\nclass Cell(Workflow):\n"
        "    def run(self): return [Experience(tokens=[1], response_text=WORD)]\n"
    )
    spec = importlib.util.spec_from_file_location("not_on_the_path", tmp_path / "cell.py")
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    tasks = [local("one"), local("two"), Task(module.Cell), Task(f"{tmp_path}/cell.py:Cell")]
    assert [each.response_text for each in (await run(scheduler, *tasks))[1]] == ["one", "two", "cell", "cell"]


async def test_each_rollout_has_a_task_of_its_own_and_may_get_ray_objects_in_it(scheduler):
    class Greedy(Workflow):
        def run(self):
            self.task.raw_task["seen"].append(ray.get(self.task.workflow_args["table"])[3])
            return [Experience(tokens=torch.tensor(self.task.raw_task["seen"]))]

    task = Task(Greedy, {"seen": []}, {"table": ray.put(np.arange(10**5))}, 4)
    scheduler.schedule([task], 0)
    task.raw_task["seen"].append("too late")
    del task
    assert [each.tokens.tolist() for each in (await scheduler.get_results(0))[1]] == [[3]] * 4


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (Task("unheard of"), 'No workflow "unheard of"'),
        (Task(), "not a class derived from"),
        (Task(Scripted, repeat_times=0), "repeat_times"),
        (Task(Scripted, {"lock": threading.Lock()}), "can't be pickled"),
    ],
)
async def test_a_bad_task_is_refused_with_its_whole_call(scheduler, bad, message):
    with pytest.raises(TidemillError, match=message):
        scheduler.schedule([Task(Scripted), bad], 0)
    assert not scheduler.has_step(0)


async def test_a_split_workflow_that_misnumbers_its_rollouts_is_told_so(scheduler):
    class Misnumbered(Workflow):
        can_repeat = True

        def run(self):
            return [Experience(tokens=[1], eid=EID(run=run)) for run in range(self.repeat_times)]

    (status,), experiences = await run(scheduler, Task(Misnumbered, repeat_times=4))
    assert (experiences, "Number them from self.run_id_base" in status.message) == ([], True)


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_workflow_that_can_be_reset_is_built_once_on_each_runner(scheduler, is_async):
    class Kept(Workflow):
        can_reset, resets = True, 0

        def reset(self, task):
            self.resets += 1

        def run(self):
            return [Experience(tokens=[self.resets, self.task.raw_task["row"]])]

        async def run_async(self):
            await asyncio.sleep(0.01)
            return self.run()

    Kept.is_async = is_async
    tokens = [e.tokens for row in range(2) for e in (await run(scheduler, Task(Kept, {"row": row}, {}, 4)))[1]]
    assert tokens == [[0, 0], [1, 0]] * 2 + [[2, 1], [3, 1]] * 2


async def test_the_lowest_batch_goes_first_and_a_runner_overlaps_only_so_many(model, tmp_path):
    async with started(model, max_concurrent_tasks=2) as scheduler:
        for batch in (0, 9, "3/eval", 3):
            scheduler.schedule([scripted(tmp_path / "log", gate=tmp_path / f"gate{batch}"[:5])] * 2, batch)
        assert (len(scheduler.running_tasks), len(scheduler.pending_tasks)) == (2, 6)
        (tmp_path / "gate0").touch()
        await scheduler.get_results(0)
        assert [each["batch"] for each in scheduler.waiting_for()] == [3, 3]


async def test_a_sync_workflow_has_its_runner_to_itself(scheduler, tmp_path):
    scheduler.schedule([scripted(tmp_path / "plain", None, Plain, gate=tmp_path / "gate")], 0)
    _, experiences = await run(scheduler, *[Task(Scripted)] * 6, batch=1)
    (tmp_path / "gate").touch()
    await scheduler.get_results(0)
    assert len({each.info["pid"] for each in experiences} | {*pids(tmp_path / "plain")}) == 2
    assert len({each.info["pid"] for each in experiences}) == 1


async def test_stragglers_get_their_grace_and_are_then_cancelled(model, tmp_path):
    async with started(model, over_rollout={"wait_after_min": 2}) as scheduler:
        tasks = [Task(Scripted), Task(Scripted, {"seconds": 0.2}), scripted(tmp_path / "slow", "ask")]
        numbers = scheduler.schedule(tasks, 0)
        statuses, _ = await scheduler.get_results(0, min_num=1)
        assert [status.task for status in statuses] == numbers[:2]
        await until_async((tmp_path / "slow.cancelled").exists)
        await model.until_in_progress.remote(0)


async def test_auxiliary_models_reach_the_workflow_with_their_replicas_shared_out(model):
    class Judged(Workflow):
        def run(self):
            return [Experience(tokens=[each.generate("")[0].response_text for each in self.auxiliary_models])]

    judge, left, right = (ray.remote(num_cpus=0)(Dummy).remote(name) for name in ("judge", "left", "right"))
    async with started(model, [judge, [left, right]], runner_per_model=2) as scheduler:
        _, experiences = await run(scheduler, Task(Judged), Task(Judged))
    assert [each.tokens for each in experiences] == [["judge", "left"], ["judge", "right"]]


async def test_stop_ends_runners_and_their_children_and_start_works_again(model, tmp_path):
    scheduler = Scheduler(SchedulerConfig(), [model])
    scheduler.schedule([Task(Scripted)], "kept")
    with pytest.raises(TidemillError, match="not running"):
        await scheduler.get_results("kept")
    await scheduler.start()
    await scheduler.wait_all()
    waiting = asyncio.create_task(run(scheduler, scripted(tmp_path / "log", "ask", Plain, children=True)))
    await model.until_in_progress.remote(1)
    await scheduler.stop()

    assert is_gone(*pids(tmp_path / "log"))
    assert await waiting == ([], [])
    await model.until_in_progress.remote(0)
    await until_async(lambda: all(map(is_gone, pids(tmp_path / "log") + pids(tmp_path / "log.children"))))
    await scheduler.start()
    assert len((await run(scheduler, Task(Scripted), batch="kept"))[0]) == 2
    await scheduler.stop()


async def test_with_a_store_only_statuses_come_back_and_name_the_accepted_rows(model, tmp_path):
    with store.serve() as server, store.connect(server.address) as client:
        scheduler = ElasticScheduler(SchedulerConfig(), runners=1)
        scheduler.use_engines({"only": model})
        scheduler.use_store(server.address)
        await scheduler.start()
        tasks = [scripted(tmp_path / "log", "raise", repeats=3), Task(Repeating)]
        (status, untrainable), experiences = await run(scheduler, *tasks, batch=5)
        scheduler.schedule([Task(Scripted)], "3/named", step=8)
        (later,), _ = await scheduler.get_results("3/named")
        await scheduler.stop()
        assert experiences == []
        assert list(client.get_meta(["run"], 1, 8, "train").rows) == list(later.rows.rows)
        assert sorted(client.get_columns(status.rows)["run"]) == [0, 1, 2]
    assert (untrainable.ok, len(untrainable.rows)) == (False, 0)
    assert "logprobs" in untrainable.message


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"runner_per_model": 0}, "scheduler.runner_per_model is 0"),
        ({"dynamic_timeout": {"enabled": True}}, "scheduler.dynamic_timeout.enabled"),
        ({"over_rollout": {"ratio": 1}}, "scheduler.over_rollout.ratio is 1: .* less than 1"),
    ],
)
async def test_an_impossible_option_is_refused_by_name(model, options, message):
    with pytest.raises(TidemillError, match=message):
        Scheduler(SchedulerConfig(**options), [model])
