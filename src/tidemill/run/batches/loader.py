"""The training batches, step after step: first those that the journal has recorded, and then new ones."""

import asyncio

from tidemill.core.process.waiting import cancel
from tidemill.run.batches.batch import Batch
from tidemill.run.batches.collect import RolloutCollector
from tidemill.run.batches.plan import TaskCursor, left_behind_after, plan_step
from tidemill.run.batches.ready import ReadyBatches
from tidemill.run.config import RunConfig
from tidemill.run.folder.run_folder import Progress
from tidemill.run.journal.journal import Journal


class RolloutLoader:
    def __init__(self, collector: RolloutCollector, journal: Journal, progress: Progress, config: RunConfig) -> None:
        self._collector, self._journal, self._progress, self._config = collector, journal, progress, config
        self._batches: PlannedBatches | ReadyBatches | None = None

    async def next(self) -> Batch:
        """The batch of the step after `progress.step`. The engines must have the weights of `progress.step`."""
        collector, progress, config = self._collector, self._progress, self._config
        if recorded := self._journal.step(progress.step + 1):
            return await collector.replayed_batch(self._journal, recorded)
        if not self._batches and config.train.take_ready:
            self._batches = ReadyBatches(collector, progress, config.train)
        self._batches = self._batches or PlannedBatches(collector, progress, config)
        return await self._batches.batch(progress.step + 1)

    async def clear(self, batch: Batch) -> None:
        """Free the rows of a batch that has been trained on or evaluated."""
        await (self._batches.clear(batch) if self._batches else self._collector.clear(batch.step))

    def advance(self, batch: Batch) -> None:
        """Move the progress past the batch, which has been trained on."""
        progress, ended = self._progress, {group.number for group in batch.groups if group.number is not None}
        cursor = TaskCursor(progress.position, progress.in_flight)
        cursor.remove([*ended, *batch.left_behind])
        progress.step, progress.position, progress.in_flight = batch.step, cursor.position, cursor.skipped
        progress.left_behind = left_behind_after(batch.step, progress.left_behind, ended, batch.left_behind)

    async def cancel(self) -> None:
        """Cancel the tasks in progress. `next` starts again from the progress, and from what the journal has."""
        batches, self._batches = self._batches, None
        if batches:
            await batches.cancel()


class PlannedBatches:
    """A step's tasks are scheduled once the engines have weights that are recent enough, and it waits for just those.

    So the bound holds with nothing thrown away, and slow rollouts are trained on as surely as quick ones.
    """

    def __init__(self, collector: RolloutCollector, progress: Progress, config: RunConfig) -> None:
        self._collector, self._progress = collector, progress
        self._config, self._over_rollout = config.train, config.scheduler.over_rollout.ratio
        self._cursor = TaskCursor(progress.position, progress.in_flight)
        self._pending: dict[int, asyncio.Task[Batch]] = {}

    async def batch(self, step: int) -> Batch:
        config = self._config
        self._pending.pop(step - 1, None)
        for ahead in range(step, min(step + config.max_staleness, config.steps) + 1):
            if ahead not in self._pending:
                left_behind = self._progress.left_behind if ahead == step else {}  # over-rollout is synchronous
                plan = plan_step(
                    ahead, self._cursor.take(config.tasks_per_step), left_behind, config, self._over_rollout
                )
                self._pending[ahead] = asyncio.create_task(self._collector.training_batch(plan, self._cursor))
        return await self._pending[step]

    async def clear(self, batch: Batch) -> None:
        await self._collector.clear(batch.step)

    async def cancel(self) -> None:
        await cancel(self._pending.values())
