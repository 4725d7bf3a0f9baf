"""Batches under `train.take_ready`: tasks are started ahead, and a step takes those that `ReadyQueue` chooses."""

import asyncio
import contextlib
from collections.abc import Coroutine, Iterable
from itertools import groupby
from typing import Any

from tidemill.core.process.waiting import cancel
from tidemill.run.batches.batch import Batch, Group
from tidemill.run.batches.collect import RolloutCollector
from tidemill.run.batches.plan import TaskCursor
from tidemill.run.batches.ready_queue import Completion, ReadyQueue
from tidemill.run.batches.sampling import Sampling
from tidemill.run.batches.tasks import TaskRow
from tidemill.run.config import TrainConfig
from tidemill.run.folder.run_folder import Progress
from tidemill.store.errors import UnavailableError


class ReadyBatches:
    def __init__(self, collector: RolloutCollector, progress: Progress, config: TrainConfig) -> None:
        self._collector, self._config, self._left_behind = collector, config, progress.left_behind
        self._cursor = TaskCursor(progress.position, [*progress.in_flight, *progress.left_behind])
        self._queue, self._step = ReadyQueue(config), progress.step + 1
        self._groups: dict[int, Group] = {}  # the complete ones
        self._scheduled_for: dict[int, int] = {}  # the step of every task in the queue
        self._restoring: set[int] = set()
        self._jobs: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()
        self._replaced_runners = collector.replaced_runners

    async def batch(self, step: int) -> Batch:
        batch, queue, self._step = self._collector.new_batch(step, "train"), self._queue, step
        while True:
            self._changed.clear()
            for job in [each for each in self._jobs if each.done()]:
                self._jobs.remove(job)
                job.result()
            unused = self._drop_filtered(batch) + self._restart_expired(step)
            self._start_further(batch)
            if unused:
                await self._collector.free(unused)
            # What the journal has may be older than all else, so it is waited for.
            elif not self._restoring and (chosen := queue.choose(step)):
                break
            else:
                await self._changed.wait()
        for number in chosen:
            group = self._take(number)
            # A held group is whole within the bound, unless its workflow gives old answers, which the loop refuses.
            group.min_version = None if queue.is_held(number) else step - 1 - self._config.max_staleness
            batch.groups.append(group)
        queue.remove(chosen)
        batch.replaced_runners = self._collector.replaced_runners - self._replaced_runners
        self._replaced_runners += batch.replaced_runners
        return batch

    async def clear(self, batch: Batch) -> None:
        with contextlib.suppress(UnavailableError):  # this step is done, and the next one will find the fault too
            await self._collector.free(batch.groups)
        await self._collector.clear(batch.step, set(self._scheduled_for.values()))

    async def cancel(self) -> None:
        while self._jobs:  # one that ends may have begun another
            jobs, self._jobs = self._jobs, set()
            await cancel(jobs)

    def _drop_filtered(self, batch: Batch) -> list[Group]:
        allowed = (self._config.resample_rounds or 0) * self._config.tasks_per_step - len(batch.groups)
        batch.groups += (dropped := [*map(self._take, self._queue.drop_filtered(allowed))])
        return dropped

    def _restart_expired(self, step: int) -> list[Group]:
        again = self._queue.restart_expired(step)
        expired = [*map(self._take, again)]
        self._start(again.items(), min_version=step - 1)
        return expired

    def _start_further(self, batch: Batch) -> None:
        queue, size = self._queue, self._config.tasks_per_step
        numbers = self._cursor.take(queue.room(batch.step))
        self._start((number, batch.step + place // size) for place, number in enumerate(numbers, len(queue)))
        queue.start(numbers)
        if missing := len(batch.groups) - len(batch.replacements):
            batch.replacements += numbers[-missing:]

    def _start(self, steps: Iterable[tuple[int, int]], min_version: int | None = None) -> None:
        """Takes tasks' numbers, each with the step that it is likely to be trained in."""
        for step, pairs in groupby(steps, key=lambda pair: pair[1]):
            rows = self._collector.training_rows(numbers := [number for number, _ in pairs])
            self._scheduled_for |= dict.fromkeys(numbers, step)
            recorded = self._collector.sampler.recorded
            self._restoring |= {number for number, row in zip(numbers, rows, strict=True) if recorded(row, min_version)}
            job = Sampling(rows, "train", step, self._on_group, min_version=min_version, on_rerun=self._on_rerun)
            self._spawn(self._collector.sample(job))

    def _on_rerun(self, row: TaskRow) -> None:
        """While steps go on, so do the pauses of their engine. A task that hangs would then run again and again."""
        assert row.number is not None
        self._queue.hold(row.number, self._step)

    def _on_group(self, group: Group) -> None:
        self._spawn(self._finish(group))

    async def _finish(self, group: Group) -> None:
        number = group.number
        assert number is not None
        group.is_filtered = bool(self._config.resample_rounds) and group.lacks_spread
        group.left_behind_at = self._left_behind.get(number)
        await self._collector.score([] if group.is_filtered else [group])
        self._groups[number] = group
        self._queue.finish(number, Completion(group.status.ok, group.newest_version, group.is_filtered))
        self._restoring.discard(number)

    def _take(self, number: int) -> Group:
        del self._scheduled_for[number]
        return self._groups.pop(number)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._jobs.add(job := asyncio.create_task(work))
        job.add_done_callback(lambda _: self._changed.set())
