"""A run as its autoscaler sees it: the load that it has, and the runners and engines that it puts on each node."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence

from tidemill.cluster.autoscale.autoscaler import Autoscaler
from tidemill.cluster.autoscale.lease import NodeLease
from tidemill.cluster.autoscale.load import Load
from tidemill.cluster.providers import open_provider
from tidemill.cluster.state import own_node
from tidemill.core.errors import InputError, RunError
from tidemill.core.process.waiting import cancel
from tidemill.rollout.scheduler.amounts import fit_on
from tidemill.rollout.scheduler.elastic import ElasticScheduler
from tidemill.run.config import RunConfig
from tidemill.run.config.node_plan import plan_node, spare_gpus
from tidemill.run.folder.run_folder import RunFolder
from tidemill.run.monitor.display import Display
from tidemill.serving.actors.shell import Placement
from tidemill.serving.engine_pool import EnginePool


class RunWorkload:
    def __init__(self, config: RunConfig, scheduler: ElasticScheduler, engines: EnginePool) -> None:
        self._scheduler = scheduler
        self._engines = engines
        self._plan = plan_node(config)
        self.longest_task_s = config.scheduler.max_timeout
        self._load = Load(config.fleet.patience, config.fleet.head_runners * config.scheduler.max_concurrent_tasks)
        self.slots_per_block = config.fleet.nodes_per_block * self._plan.runners * config.scheduler.max_concurrent_tasks

    def record_batch(self) -> None:
        self._load.record_batch(self._scheduler.slots())

    def outstanding(self, held_slots: int, waits_s: Sequence[float], now: float) -> int:
        return self._load.outstanding(self._scheduler.slots(), held_slots, waits_s, now)

    def running_tasks(self, lease: NodeLease) -> int:
        return self._scheduler.running_at(lease)

    async def run_on(self, lease: NodeLease) -> None:
        plan = self._plan
        placements = [Placement(plan.engine_model, plan.gpus_per_engine, lease.placement)] * plan.engines
        async with self._engines.running(placements, lease) as ready:
            await ready
            await self._scheduler.occupy(lease, plan.runners)


@contextlib.asynccontextmanager
async def fleet_for(
    config: RunConfig, scheduler: ElasticScheduler, engines: EnginePool, folder: RunFolder, display: Display
) -> AsyncIterator[Autoscaler]:
    """The scheduler must have been started."""
    workload = RunWorkload(config, scheduler, engines)
    with open_provider(config.fleet, spare_gpus(config) if config.fleet.provider == "local" else []) as provider:
        autoscaler = Autoscaler(config.fleet, provider, workload.slots_per_block, workload, folder.blocks, display)

        def on_schedule() -> None:
            workload.record_batch()
            autoscaler.wake()

        scheduler.on_schedule = on_schedule
        async with _head_runners(config, scheduler), autoscaler.running(scheduler.fail):
            yield autoscaler


@contextlib.asynccontextmanager
async def _head_runners(config: RunConfig, scheduler: ElasticScheduler) -> AsyncIterator[None]:
    if not (runners := config.fleet.head_runners):
        yield
        return
    node = own_node()
    for name, amount in config.scheduler.runner_resources.items():
        if amount and fit_on(name, amount, node.total) < runners:
            lack = f"need {amount * runners:g} of {name}, and this machine has {node.total.get(name, 0):g}"
            raise InputError(f"fleet.head_runners: {runners} runners {lack}.")

    def on_change() -> None:
        if lease.fault:
            scheduler.fail(RunError(lease.fault))

    lease = NodeLease(node.id, on_change=on_change)
    runners_task = asyncio.create_task(scheduler.occupy(lease, runners))
    try:
        yield
    finally:
        await cancel([runners_task])
