"""The training batches, step after step: first those that the journal has recorded, and then new ones."""

import asyncio
from collections.abc import Callable

from tidemill.core.process.waiting import cancel, in_thread
from tidemill.run.batches.batch import Batch
from tidemill.run.batches.collect import RolloutCollector
from tidemill.run.batches.difficulty import DifficultyFilter
from tidemill.run.batches.plan import TaskCursor, left_behind_after, plan_step
from tidemill.run.batches.ready import ReadyBatches
from tidemill.run.config import RunConfig
from tidemill.run.folder.durable import JsonLines
from tidemill.run.folder.record import ledger_entry
from tidemill.run.folder.run_folder import Progress
from tidemill.run.inputs.read import Inputs
from tidemill.run.journal.journal import Journal


class RolloutLoader:
    def __init__(
        self, collector: RolloutCollector, journal: Journal, ledger: JsonLines, progress: Progress, inputs: Inputs
    ) -> None:
        self._collector, self._journal, self._ledger, self._progress = collector, journal, ledger, progress
        self._config, self._sources = inputs.config, inputs.sources
        self._batches: PlannedBatches | ReadyBatches | None = None
        self._filter: DifficultyFilter | None = None

    async def next(self) -> Batch:
        """The batch of the step after `progress.step`. The engines must have the weights of `progress.step`."""
        step = self._progress.step + 1
        if recorded := self._journal.step(step):
            return await self._collector.replayed_batch(self._journal, recorded)
        self._batches = batches = self._batches or await self._start()
        batch = await batches.batch(step)
        # Both at once. What is decided from here on is then decided alike by a resume from this step.
        if self._filter:
            batch.skips = batches.cursor.take_skips()
            self._filter.observe(ledger_entry(batch, group) for group in batch.groups)
        return batch

    async def clear(self, batch: Batch) -> None:
        """Free the rows of a batch that has been trained on or evaluated."""
        await (self._batches.clear(batch) if self._batches else self._collector.clear(batch.step))

    def advance(self, batch: Batch) -> None:
        """Move the progress past the batch, which has been trained on."""
        progress, ended = self._progress, {group.number for group in batch.groups if group.number is not None}
        cursor = TaskCursor(progress.position, progress.in_flight)
        cursor.remove([*ended, *batch.left_behind], batch.skips)
        progress.step, progress.position, progress.in_flight = batch.step, cursor.position, cursor.waiting
        progress.left_behind = left_behind_after(batch.step, progress.left_behind, ended, batch.left_behind)

    async def cancel(self) -> None:
        """Cancel the tasks in progress. `next` starts again from the progress, and from what the journal has."""
        batches, self._batches = self._batches, None
        if batches:
            await batches.cancel()

    async def _start(self) -> "PlannedBatches | ReadyBatches":
        config = self._config
        if config.train.difficulty_filter:
            self._filter = difficulty = DifficultyFilter(self._sources, config.train.seed)
            await in_thread(lambda: difficulty.observe(self._ledger.read()))
        skips = self._filter.skips if self._filter else lambda _: False
        if config.train.take_ready:
            return ReadyBatches(self._collector, self._progress, config.train, skips)
        return PlannedBatches(self._collector, self._progress, config, skips)


class PlannedBatches:
    """A step's tasks are scheduled once the engines have weights that are recent enough, and it waits for just those.

    So the bound holds with nothing thrown away, and slow rollouts are trained on as surely as quick ones.
    """

    def __init__(
        self, collector: RolloutCollector, progress: Progress, config: RunConfig, skips: Callable[[int], bool]
    ) -> None:
        self._collector, self._progress = collector, progress
        self._config, self._over_rollout = config.train, config.scheduler.over_rollout.ratio
        self.cursor = TaskCursor(progress.position, progress.in_flight, skips)
        self._pending: dict[int, asyncio.Task[Batch]] = {}

    async def batch(self, step: int) -> Batch:
        config = self._config
        self._pending.pop(step - 1, None)
        for ahead in range(step, min(step + config.max_staleness, config.steps) + 1):
            if ahead not in self._pending:
                left_behind = self._progress.left_behind if ahead == step else {}  # over-rollout is synchronous
                plan = plan_step(
                    ahead, self.cursor.take(config.tasks_per_step), left_behind, config, self._over_rollout
                )
                self._pending[ahead] = asyncio.create_task(self._collector.training_batch(plan, self.cursor))
        return await self._pending[step]

    async def clear(self, batch: Batch) -> None:
        await self._collector.clear(batch.step)

    async def cancel(self) -> None:
        await cancel(self._pending.values())
