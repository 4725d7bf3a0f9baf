"""The training batches, step after step, sampled up to `max_staleness` steps ahead of the trainer.

A step's tasks are scheduled once the engines have weights that are recent enough for it, and it waits for just those
tasks. So the bound holds with nothing thrown away, and slow rollouts are trained on as surely as quick ones.
"""

import asyncio

from tidemill.core.waiting import cancel
from tidemill.run.batches.batch import Batch
from tidemill.run.batches.collect import RolloutCollector
from tidemill.run.batches.plan import StepPlan, TaskCursor, plan_step
from tidemill.run.config import RunConfig
from tidemill.run.folder.run_folder import Progress


class RolloutLoader:
    def __init__(self, collector: RolloutCollector, progress: Progress, config: RunConfig) -> None:
        self._collector, self._progress = collector, progress
        self._config, self._over_rollout = config.train, config.scheduler.over_rollout.ratio
        self._pending: dict[int, tuple[StepPlan, asyncio.Task[Batch]]] = {}

    async def next(self) -> Batch:
        """The batch of the step after `progress.step`. The engines must have the weights of `progress.step`."""
        progress, config = self._progress, self._config
        if not self._pending:
            self._cursor, self._left_behind = TaskCursor(progress.position, progress.in_flight), progress.left_behind
        for step in range(progress.step + 1, min(progress.step + 1 + config.max_staleness, config.steps) + 1):
            if step not in self._pending:
                fresh = self._cursor.take(config.tasks_per_step)
                plan = plan_step(step, fresh, self._left_behind, config, self._over_rollout)
                self._left_behind = plan.left_behind_after(self._left_behind, [])
                self._pending[step] = plan, asyncio.create_task(self._collector.training_batch(plan, self._cursor))
        return await self._pending[progress.step + 1][1]

    def advance(self, batch: Batch) -> None:
        """Move the progress past the batch, which has been trained on."""
        progress, (plan, _) = self._progress, self._pending.pop(batch.step)
        cursor = TaskCursor(progress.position, progress.in_flight)
        cursor.remove([*plan.numbers, *batch.replacements])
        progress.step, progress.position, progress.in_flight = batch.step, cursor.position, cursor.skipped
        progress.left_behind = plan.left_behind_after(progress.left_behind, batch.left_behind)

    async def cancel(self) -> None:
        """Cancel the batches in progress. `next` schedules their tasks again."""
        pending, self._pending = self._pending, {}
        await cancel(task for _, task in pending.values())
