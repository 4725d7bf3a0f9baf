"""A run's components: starting them on the Ray that this process is connected to, and stopping them again.

The processes start side by side, since most of their start is imports. None loads a model before the input is checked.
"""

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

import psutil

from tidemill.cluster.runtime import watchdog
from tidemill.cluster.state import Node, live_nodes, own_node
from tidemill.core.errors import DeviceError, RunError, TrainerLost
from tidemill.core.process.restarts import RestartBudget
from tidemill.core.process.waiting import cancel, unless_raised
from tidemill.rollout.scheduler.elastic import ElasticScheduler
from tidemill.run.actors.auxiliary import AuxiliaryModels
from tidemill.run.actors.learner_group import LearnerGroup
from tidemill.run.actors.placement import Placements, place_actors
from tidemill.run.actors.run_store import RunStore
from tidemill.run.batches.collect import RolloutCollector
from tidemill.run.folder.run_folder import RunFolder
from tidemill.run.inputs.model_folders import ModelFolders, with_adapter_folders
from tidemill.run.inputs.read import Inputs, data_warnings
from tidemill.run.monitor.display import Display
from tidemill.run.monitor.stalls import report_stalls
from tidemill.serving.colocation import ColocatedPool, ColocatedSync
from tidemill.serving.engine_pool import EnginePool
from tidemill.serving.weight_broadcast import BroadcastSync
from tidemill.serving.weight_sync import ReplicaSync, ServerSync


@dataclass(frozen=True)
class Components:
    learners: LearnerGroup
    engines: EnginePool
    engines_ready: asyncio.Future[Any]
    """Done once the engines that the config names serve. They need the trainer's weights first."""
    auxiliary: AuxiliaryModels
    scheduler: ElasticScheduler
    scheduler_ready: asyncio.Future[None]
    store: RunStore
    collector: RolloutCollector
    warnings: list[str]
    """About the task files."""

    def load(self, *, is_frozen: bool = False) -> None:
        """Have every model begin to load. The weights must be in their folders."""
        self.learners.load(is_frozen=is_frozen)
        self.auxiliary.load()
        self.engines.load()


@asynccontextmanager
async def starting_components(
    inputs: Inputs, models: ModelFolders, folder: RunFolder | None, display: Display
) -> AsyncIterator[Components]:
    """Yields once the tokenizers and the prompts are checked. Only several ranks, and servers, need the `folder`."""
    config, node = with_adapter_folders(inputs.config, models), own_node()

    async def start(device: str, wanted: str) -> Components:
        placements, budget = place_actors(config, device, _cores(node), node, live_nodes()), RestartBudget()
        while True:
            try:
                return await stack.enter_async_context(_started(placements, wanted, inputs, models, folder, display))
            except TrainerLost as error:
                if budget.record_failure(0):
                    raise RunError(f"The trainer dies again and again as it starts. {error}") from None

    async with AsyncExitStack() as stack:
        stack.enter_context(watchdog.watching(display.warn))
        try:
            components = await start(_likely_device(config.model.device, node), config.model.device)
        except DeviceError:
            from tidemill.model.device import choose_device

            device = choose_device(config.model.device).type
            components = await start(device, device)
        yield components


def _likely_device(wanted: str, node: Node) -> str:
    """A guess, since asking torch would mean importing it here first. The first rank objects if it is wrong."""
    if wanted != "auto":
        return wanted
    is_hidden = sys.platform == "darwin" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")  # Ray counts Apple's
    return "cuda" if node.total.get("GPU") and not is_hidden else "cpu"


@asynccontextmanager
async def _started(
    placements: Placements,
    wanted: str,
    inputs: Inputs,
    models: ModelFolders,
    folder: RunFolder | None,
    display: Display,
) -> AsyncIterator[Components]:
    """`wanted` is a `model.device`. In the first rank's process, it must come to the device of the placements."""
    config, (model, adapter) = inputs.config, models.model

    async def check() -> list[str]:
        context_length = await learners.check_models(wanted, models.others)
        return await data_warnings(inputs, learners.measure, context_length, learners.check_chat)

    async with AsyncExitStack() as stack:
        shared = folder.path if folder else None
        learners = LearnerGroup(config, model, placements.ranks, shared, is_local=placements.is_local)
        learners.start()
        stack.callback(learners.stop)

        auxiliary = AuxiliaryModels(config, models, placements.auxiliary)
        stack.callback(auxiliary.stop)

        runners = (
            0 if config.fleet.provider else config.scheduler.runner_per_model * max(1, config.engine.separate_engines)
        )
        scheduler = ElasticScheduler(config.scheduler, auxiliary.for_workflows, runners, inputs.code)

        store = RunStore(config.store, scheduler.use_store, display.warn)
        scheduler.probe_store_with(store.probe)
        store.open()
        stack.push_async_callback(store.close)

        hooks = scheduler.use_engines, display.warn, scheduler.fail
        if not folder or config.engine.kind == "embedded":
            engines = EnginePool(ReplicaSync(learners, model, adapter, config.engine), *hooks)
        elif config.engine.colocate:
            colocated = ColocatedSync(learners, model, adapter, config.engine, folder.servers)
            stack.callback(colocated.remove_weights)
            engines = ColocatedPool(colocated, *hooks, learners, auxiliary.until_loaded)
        else:
            given = learners, model, adapter, config.engine, folder.servers
            sync = ServerSync(*given) if config.engine.weight_sync == "files" else BroadcastSync(*given, display.warn)
            stack.callback(sync.remove_weights)
            engines = EnginePool(sync, *hooks)
        engines_ready = await stack.enter_async_context(engines.running(placements.engines))

        stack.push_async_callback(scheduler.stop)
        stack.push_async_callback(cancel, [scheduler_ready := asyncio.create_task(scheduler.start())])

        stalls = report_stalls(lambda: None, lambda: ["the trainer, to start and to check the input"], display.warn)
        warnings = await unless_raised(check(), stalls)
        collector = RolloutCollector(inputs, scheduler, store, engines, auxiliary)
        yield Components(
            learners, engines, engines_ready, auxiliary, scheduler, scheduler_ready, store, collector, warnings
        )


def _cores(node: Node) -> int:
    # Ray's count respects a container's limit, and the affinity a batch job's.
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    return min(filter(None, [int(node.total.get("CPU", 0)), psutil.cpu_count(logical=False), allowed]), default=1)
