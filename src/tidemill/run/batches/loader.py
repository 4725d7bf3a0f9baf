"""The training batches, step after step, sampled up to `max_staleness` steps ahead of the trainer.

A step's tasks are scheduled once the engines have weights that are recent enough for it, and it waits for just those
tasks. So the bound holds with nothing thrown away, and slow answers are trained on as surely as quick ones.
"""

import asyncio

from tidemill.core.waiting import cancel
from tidemill.run.batches.batch import Batch
from tidemill.run.batches.collect import Rollouts
from tidemill.run.batches.plan import Numbers, Plan, plan_step
from tidemill.run.config import LoopConfig
from tidemill.run.folder.run_folder import Progress


class Feed:
    def __init__(self, rollouts: Rollouts, progress: Progress, config: LoopConfig, over_rollout: float) -> None:
        self._rollouts, self._progress = rollouts, progress
        self._config, self._over_rollout = config, over_rollout
        self._coming: dict[int, tuple[Plan, asyncio.Task[Batch]]] = {}

    async def next(self) -> Batch:
        """That of the step after the progress's. The engines must have the weights of the progress's step."""
        progress, config = self._progress, self._config
        if not self._coming:
            self._numbers, self._left_behind = Numbers(progress.position, progress.in_flight), progress.left_behind
        for step in range(progress.step + 1, min(progress.step + 1 + config.max_staleness, config.steps) + 1):
            if step not in self._coming:
                fresh = self._numbers.take(config.tasks_per_step)
                plan = plan_step(step, fresh, self._left_behind, config, self._over_rollout)
                self._left_behind = plan.left_behind_after(self._left_behind, [])
                self._coming[step] = plan, asyncio.create_task(self._rollouts.training_batch(plan, self._numbers))
        return await self._coming[progress.step + 1][1]

    def advance(self, batch: Batch) -> None:
        """Move the progress past the batch, which has been trained on."""
        progress, (plan, _) = self._progress, self._coming.pop(batch.step)
        place = Numbers(progress.position, progress.in_flight)
        place.remove([*plan.numbers, *batch.replacements])
        progress.step, progress.position, progress.in_flight = batch.step, place.position, place.skipped
        progress.left_behind = plan.left_behind_after(progress.left_behind, batch.left_behind)

    async def cancel(self) -> None:
        """Give up the batches in progress. `next` schedules their tasks again."""
        coming, self._coming = self._coming, {}
        await cancel(task for _, task in coming.values())
