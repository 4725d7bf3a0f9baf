"""A run on Ray, from start to end. If the trainer dies, the run goes back to its last checkpoint.

The runners, the engines and the fleet stay meanwhile, so that no block is given back to wait in a queue again.
"""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import msgspec

from tidemill.cluster.autoscale.autoscaler import Autoscaler
from tidemill.cluster.state import live_nodes, own_node, snapshot
from tidemill.core.errors import OutOfMemory, RunError, TrainerLost
from tidemill.core.process.restarts import RestartBudget
from tidemill.core.process.waiting import in_thread, unless_raised
from tidemill.run.actors.workload import fleet_for
from tidemill.run.components import Components, starting_components
from tidemill.run.folder import record
from tidemill.run.folder.run_folder import Progress, RunFolder
from tidemill.run.inputs.model_folders import ModelFolders
from tidemill.run.inputs.read import Inputs
from tidemill.run.interrupts import InCaller, unless_stopped
from tidemill.run.loop import Loop, OnStep
from tidemill.run.memory.advice import ways_to_save, why_it_does_not_fit
from tidemill.run.memory.job import Job, Machine, sample_prompts
from tidemill.run.monitor import live
from tidemill.run.monitor.display import Display
from tidemill.run.monitor.stalls import report_stalls, waits
from tidemill.store.errors import StoreError

_REPORTED_SHAPES = 100


async def run_on_ray(
    inputs: Inputs,
    models: ModelFolders,
    folder: RunFolder,
    begin: Callable[[], Progress],
    roll_back: Callable[[], Progress],
    display: Display,
    callback: Callable[[dict[str, Any]], bool] | None,
    stop: asyncio.Event,
    in_caller: InCaller,
) -> None:
    """`begin` is called once the input is known to be good. Until then, nothing is written into the folder."""
    record.warm_up()  # now, while Ray is still starting, and not in the first step
    async with AsyncExitStack() as stack:
        components = await unless_stopped(
            stack.enter_async_context(starting_components(inputs, models, folder, display)), stop
        )
        display.say(f"Training {inputs.config.model.name} on {inputs.count('train'):,} tasks, into {folder.path}")
        for warning in components.warnings:
            display.warn(warning)
        job, machine = await unless_stopped(_measure(inputs, models, components), stop)
        if reason := why_it_does_not_fit(job, machine):
            display.warn(reason)
        on_step = (lambda line: in_caller(partial(callback, line))) if callback else None
        advice = partial(ways_to_save, job, machine)
        run = _Run(inputs, components, folder, await in_caller(begin), display, stop, advice, on_step)
        components.load()
        await stack.enter_async_context(live.answering(folder.path, own_node().ip, run.report))

        async def start_and_train() -> None:
            await unless_stopped(components.scheduler_ready, stop)
            if inputs.config.fleet.provider:
                fleet = fleet_for(inputs.config, components.scheduler, components.engines, folder, display)
                run.autoscaler = await stack.enter_async_context(fleet)
            await run.train(roll_back)

        await unless_raised(start_and_train(), report_stalls(run.progress_marker, run.waiting_for, display.warn))


async def _measure(inputs: Inputs, models: ModelFolders, components: Components) -> tuple[Job, Machine]:
    """The machine is the first rank's, with as many GPUs as Ray has."""
    measures, machine = await components.learners.measure_job(models.others, await in_thread(sample_prompts, inputs))
    if machine.gpus:
        nodes = [node for node in live_nodes() if node.total.get("GPU")]
        gpus = int(sum(node.total["GPU"] for node in nodes))
        machine = replace(machine, gpus=gpus, host_bytes=machine.host_bytes if len(nodes) == 1 else None)
    return Job(inputs.config, *measures), machine


class _Run:
    def __init__(
        self,
        inputs: Inputs,
        components: Components,
        folder: RunFolder,
        progress: Progress,
        display: Display,
        stop: asyncio.Event,
        ways_to_save: Callable[[int], str],
        on_step: OnStep | None,
    ) -> None:
        """`ways_to_save` gives advice on memory, from the tokens of the longest sequence, or 0."""
        self._ways_to_save, self._on_step = ways_to_save, on_step
        self._inputs, self._components, self._folder = inputs, components, folder
        self._progress, self._display, self._stop = progress, display, stop
        self._has_restarted = False
        self.autoscaler: Autoscaler | None = None

    async def train(self, roll_back: Callable[[], Progress]) -> None:
        components, budget = self._components, RestartBudget()
        while True:
            try:
                return await unless_raised(self._from_checkpoint(), components.learners.until_lost())
            except OutOfMemory as error:
                raise RunError(f"The run has run out of memory: {error}\n{self._ways_to_save(error.tokens)}") from None
            except TrainerLost as error:
                components.learners.stop()
                if self._stop.is_set() or budget.record_failure(self._progress.step):
                    raise RunError(
                        f"The trainer has died{'' if self._stop.is_set() else ' again and again'}, most often for lack "
                        f"of memory. The same command resumes the run. {error}\n{self._ways_to_save(0)}"
                    ) from None
                await components.engines.suspend()
                self._progress, self._has_restarted = await in_thread(roll_back), True
                self._display.warn(f"The trainer has died. It starts again after step {self._progress.step}. {error}")
            self._display.doing("loading the model")
            components.learners.start()
            components.learners.load()
            await components.store.close()  # with the rows of the steps that are undone
            components.store.open()

    async def _from_checkpoint(self) -> None:
        await unless_stopped(self._load(), self._stop)
        state = self._folder, self._progress, self._display, self._stop
        await Loop(self._inputs, self._components, *state, self._on_step).run()

    async def _load(self) -> None:
        learners, engines, step = self._components.learners, self._components.engines, self._progress.step
        info = await learners.until_loaded()
        if not self._has_restarted:
            self._display.model_loaded(info)
        async with engines.weights_changing(step):
            await learners.prepare(self._folder.checkpoints()[-1].absolute() if step else None, step)
        await engines.publish()
        engines.use_trainer_engine(learners.own_engine)
        await asyncio.shield(self._components.engines_ready)
        await self._components.auxiliary.until_loaded()

    def progress_marker(self) -> object:
        return self._display.activity, self._progress.step, self._components.scheduler.finished_tasks

    def waiting_for(self) -> list[str]:
        return list(waits(self._components.scheduler, self._models(), self._blocks())) or [self._display.activity]

    async def report(self) -> live.Report:
        scheduler = self._components.scheduler
        run = {"folder": str(self._folder.path), "step": self._progress.step, "steps": self._inputs.config.train.steps}
        tasks = {"running_tasks": len(scheduler.running_tasks), "waiting_tasks": len(scheduler.pending_tasks)}
        return asdict(await asyncio.to_thread(snapshot, _REPORTED_SHAPES)) | {
            "run": run | tasks | {"activity": self._display.activity, "waiting_for": self.waiting_for()},
            "models": self._models(),
            "blocks": self._blocks(),
            "runners": scheduler.runners(),
            "store": await self._store_report(),
        }

    def _models(self) -> list[dict[str, str]]:
        models = self._components.learners, self._components.engines, self._components.auxiliary
        return [state for each in models for state in each.states()]

    def _blocks(self) -> list[dict[str, Any]]:
        return self.autoscaler.blocks() if self.autoscaler else []

    async def _store_report(self) -> dict[str, Any] | None:
        try:
            client = self._components.store.client
            return msgspec.to_builtins(await client.stats_async()) if client else None
        except (StoreError, TimeoutError):
            return None
