"""All that it takes to sample: starting it on the Ray that this process is connected to, and stopping it again.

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

from tidemill.cluster.state import Node, live_nodes, own_node
from tidemill.core.errors import DeviceError, RunError, TrainerLost
from tidemill.core.restarts import RestartBudget
from tidemill.core.waiting import cancel, unless_raised
from tidemill.rollout.scheduler.elastic import ElasticScheduler
from tidemill.run.actors.auxiliary import AuxiliaryModels
from tidemill.run.actors.placement import Layout, lay_out
from tidemill.run.actors.run_store import RunStore
from tidemill.run.actors.trainers import Trainers
from tidemill.run.batches.collect import Rollouts
from tidemill.run.folder.run_folder import RunFolder
from tidemill.run.inputs.model_folders import ModelFolders
from tidemill.run.inputs.read import Inputs, data_warnings
from tidemill.run.monitor.display import Display
from tidemill.run.monitor.stalls import report_stalls
from tidemill.serving.engine_pool import Engines
from tidemill.serving.weight_sync import Kind, Replicas, Servers


@dataclass(frozen=True)
class Parts:
    trainers: Trainers
    engines: Engines
    engines_ready: asyncio.Future[Any]
    """Those that the config names. They need the trainer's weights first."""
    residents: AuxiliaryModels
    scheduler: ElasticScheduler
    scheduler_ready: asyncio.Future[None]
    store: RunStore
    rollouts: Rollouts
    warnings: list[str]
    """About the task files."""

    def load(self) -> None:
        """Once the weights are in their folders: every model begins to load."""
        self.trainers.load()
        self.residents.load()
        self.engines.load()


@asynccontextmanager
async def starting_components(
    inputs: Inputs, models: ModelFolders, folder: RunFolder | None, display: Display
) -> AsyncIterator[Parts]:
    """Yields once the models' descriptions and the prompts are checked. Several ranks and servers need the folder."""
    config, node = inputs.config, own_node()

    async def start(device: str, wanted: str) -> Parts:
        layout, setbacks = lay_out(config, device, _cores(node), node, live_nodes()), RestartBudget()
        while True:
            try:
                return await stack.enter_async_context(_parts(layout, wanted, inputs, models, folder, display))
            except TrainerLost as error:
                if setbacks.is_spent_by(0):
                    raise RunError(f"The trainer dies again and again as it starts. {error}") from None

    async with AsyncExitStack() as stack:
        try:
            parts = await start(_likely_device(config.model.device, node), config.model.device)
        except DeviceError:
            from tidemill.model.device import choose_device

            device = choose_device(config.model.device).type
            parts = await start(device, device)
        yield parts


def _likely_device(wanted: str, node: Node) -> str:
    """Asking torch would mean importing it before the trainer does. So this stands, unless the trainer objects."""
    if wanted != "auto":
        return wanted
    is_hidden = sys.platform == "darwin" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")  # Ray counts Apple's
    return "cuda" if node.total.get("GPU") and not is_hidden else "cpu"


@asynccontextmanager
async def _parts(
    layout: Layout, wanted: str, inputs: Inputs, models: ModelFolders, folder: RunFolder | None, display: Display
) -> AsyncIterator[Parts]:
    """`wanted` is a `model.device`, which in the trainer's process must come to the layout's."""
    config, model = inputs.config, models.model

    async def check() -> list[str]:
        return await data_warnings(inputs, trainers.measure, await trainers.check_models(wanted, models.others))

    async with AsyncExitStack() as stack:
        trainers = Trainers(config, model, layout.ranks, folder.path if folder else None, is_local=layout.is_local)
        trainers.start()
        stack.callback(trainers.stop)
        stack.callback((residents := AuxiliaryModels(config, models, layout.others)).stop)

        runners = 0 if config.fleet.provider else config.scheduler.runner_per_model * max(1, config.engine.apart)
        scheduler = ElasticScheduler(config.scheduler, residents.auxiliary, runners, inputs.code)
        store = RunStore(config.store, scheduler.use_store)
        store.open()
        stack.push_async_callback(store.close)

        kind: Kind = Replicas(trainers, model, config.engine)
        if folder and config.engine.kind != "embedded":
            stack.callback((kind := Servers(trainers, model, config.engine, folder.servers)).remove_weights)
        engines = Engines(trainers, kind, scheduler.use_engines, display.warn, scheduler.fail)
        engines_ready = await stack.enter_async_context(engines.keeping(layout.engines))
        stack.push_async_callback(scheduler.stop)
        stack.push_async_callback(cancel, [scheduler_ready := asyncio.create_task(scheduler.start())])
        rollouts = Rollouts(inputs, scheduler, store, engines, residents, display.warn)

        stalls = report_stalls(lambda: None, lambda: ["the trainer, to start and to check the input"], display.warn)
        warnings = await unless_raised(check(), stalls)
        yield Parts(trainers, engines, engines_ready, residents, scheduler, scheduler_ready, store, rollouts, warnings)


def _cores(node: Node) -> int:
    # Ray's count respects a container's limit, and the affinity a batch job's.
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    return min(filter(None, [int(node.total.get("CPU", 0)), psutil.cpu_count(logical=False), allowed]), default=1)
