"""Runners on nodes that drain and die."""

import asyncio
import contextlib

import pytest
import ray

from tests.cluster.nodes import QUICK_TO_NOTICE, Nodes
from tests.rollout.scripted import Dummy, Plain, Scripted, pids, run, scripted, started, until_called
from tests.waiting import is_gone, until_async
from tidemill import SchedulerConfig, Task, TidemillError, Workflow
from tidemill.cluster import drain, snapshot
from tidemill.cluster.autoscale.lease import NodeLease, on_node
from tidemill.rollout.scheduler.elastic import ElasticScheduler

pytestmark = pytest.mark.isolated


@pytest.fixture(scope="module")
def ray_settings(no_ray):
    return QUICK_TO_NOTICE


@pytest.fixture(scope="module")
def model(ray_cluster):
    head = on_node(ray.get_runtime_context().get_node_id())
    return ray.remote(num_cpus=0)(Dummy).options(scheduling_strategy=head).remote()


@pytest.fixture
def nodes(ray_cluster):
    with Nodes() as nodes:
        yield nodes


class Asks(Workflow):
    def run(self):
        return self.model.generate("")


@contextlib.asynccontextmanager
async def elastic(model, **options):
    scheduler = ElasticScheduler(SchedulerConfig(**{"max_retry_times": 0} | options))
    scheduler.use_engines({"first": model})
    await scheduler.start()
    try:
        yield scheduler
    finally:
        await scheduler.stop()


def occupy(scheduler, node, runners=1):
    lease = NodeLease(node)
    return lease, asyncio.create_task(scheduler.occupy(lease, runners))


def is_listed(node):
    return node in [each.id for each in snapshot().nodes]


async def test_on_a_drain_work_finishes_if_it_can_and_otherwise_runs_again_for_free(model, nodes, tmp_path):
    quick, slow, later, gate = (tmp_path / name for name in ("quick", "slow", "later", "gate"))
    async with elastic(model) as scheduler:
        scheduler.schedule([scripted(quick, gate=gate), scripted(slow, "ask")], 0)
        lease, staying = occupy(scheduler, nodes.add())
        await until_called(quick, slow)
        await model.until_in_progress.remote(1)
        assert (lease.is_ready, scheduler.running_at(lease)) == (True, 2)

        lease.notice.give(1000)
        await asyncio.sleep(0)
        scheduler.schedule([scripted(later)], 0)
        gate.touch()
        (finished,), _ = await scheduler.get_results(0, 1, clear_timeout_tasks=False)
        assert (finished.ok, finished.interruptions, pids(later)) == (True, 0, [])

        lease.notice.give(0)
        await staying
        assert (await model.get_in_progress.remote(), scheduler.runners(), scheduler.get_all_state()) == (0, [], {})
        occupy(scheduler, ray.get_runtime_context().get_node_id())
        statuses, _ = await scheduler.get_results(0)
        assert [(each.ok, each.attempts, each.interruptions) for each in statuses] == [(True, 1, 1), (True, 1, 0)]
        assert (scheduler.replaced_runners, lease.fault) == (0, None)


async def test_a_runners_death_is_charged_but_not_that_of_its_node(model, nodes, tmp_path):
    async with elastic(model) as scheduler:
        lease, staying = occupy(scheduler, node := nodes.add())
        (crashed,), _ = await run(scheduler, scripted(tmp_path / "crashes", "os._exit", Plain))
        assert not crashed.ok and "died" in crashed.message

        scheduler.schedule([scripted(tmp_path / "innocent", "block", Plain)], 1)
        await until_called(tmp_path / "innocent")
        nodes.kill(node)
        await staying
        assert lease.fault
        occupy(scheduler, ray.get_runtime_context().get_node_id())
        (status,), _ = await scheduler.get_results(1)
        assert (status.ok, status.attempts, status.interruptions) == (True, 1, 1)


async def test_a_request_whose_engine_dies_waits_for_the_next_and_is_charged_nothing():
    here = ray.get_runtime_context().get_node_id()
    first, second = (ray.remote(num_cpus=0)(Dummy).options(scheduling_strategy=on_node(here)).remote(n) for n in "ab")
    async with elastic(first) as scheduler:
        occupy(scheduler, here)
        assert (await run(scheduler, Task(Asks)))[1][0].response_text == "a"
        ray.kill(first)
        await until_async(
            lambda: [each for each in snapshot().actors if each.state == "DEAD" and "Dummy" in each.class_name]
        )
        scheduler.schedule([Task(Asks)], 1)
        await second.get_model_version.remote()
        scheduler.use_engines({"second": second})
        (status,), (answer,) = await scheduler.get_results(1)
        assert (answer.response_text, status.attempts) == ("b", 1)


async def test_a_standalone_schedulers_runner_moves_off_a_drained_node_and_says_when_it_cannot(model, nodes, tmp_path):
    first = nodes.add(sandbox=1)
    async with started(model, runner_resources={"sandbox": 1}, max_retry_times=0) as scheduler:
        second = nodes.add(sandbox=1)
        scheduler.schedule([scripted(tmp_path / "moved", "wait", Scripted)], 0)
        await until_called(tmp_path / "moved")
        drain(first, deadline_s=1)
        (status,), _ = await scheduler.get_results(0)
        assert (status.ok, status.interruptions) == (True, 1)
        await until_async(lambda: not is_listed(first))

        scheduler.schedule([scripted(tmp_path / "stranded", "wait")], 1)
        drain(second, deadline_s=0)
        with pytest.raises(TidemillError, match="need 1 of sandbox"):
            await scheduler.get_results(1)


async def test_a_runner_that_freezes_on_another_node_is_killed_there_and_costs_no_retry(model, nodes, tmp_path, caplog):
    async with elastic(model, max_timeout=2) as scheduler:
        occupy(scheduler, node := nodes.add())
        (status,), _ = await run(scheduler, scripted(tmp_path / "log", "freeze"))
    frozen = pids(tmp_path / "log")[0]
    assert (status.ok, status.attempts, status.timeouts, status.interruptions) == (True, 1, 0, 1)
    assert is_gone(frozen) and f"ray::Runner (pid {frozen} on node {node[:8]}) has frozen" in caplog.text
