"""Getting tasks' groups into the store: from the journal if it has them, and otherwise through the scheduler.

A group is handed on as soon as it has finished, and by then it is on its way into the journal. So is an episode that
finishes before its group, and a task that starts again plays only its other episodes.
"""

import asyncio
import contextlib
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from tidemill.core.errors import RunError
from tidemill.core.process import clock
from tidemill.rollout.results import Status
from tidemill.rollout.scheduler.elastic import ElasticScheduler
from tidemill.run.actors.run_store import RunStore
from tidemill.run.batches.batch import Group, Split
from tidemill.run.batches.recorded import group_from, group_record, status_from
from tidemill.run.batches.tasks import TaskRow, task_for
from tidemill.run.config import RunConfig
from tidemill.run.journal.journal import Journal
from tidemill.run.journal.records import EpisodeRecord, GroupRecord
from tidemill.serving.engine_pool import EnginePool
from tidemill.store.client import Client
from tidemill.store.errors import StoreError, UnavailableError
from tidemill.store.meta import BatchMeta
from tidemill.workflows.finished import FinishedEpisode


@dataclass(frozen=True)
class Sampling:
    """Some tasks to get the groups of."""

    rows: Sequence[TaskRow]
    split: Split
    step: int
    """Their priority, and the `global_step` of their rows in the store."""
    on_group: Callable[[Group], None]
    samples: int | None = None
    """As `task_for` takes it."""
    wait_for: int | None = None
    """With over-rollout, how many of them are enough."""
    min_version: int | None = None
    """A group or an episode in the journal that has an older token is sampled again."""
    on_rerun: Callable[[TaskRow], None] = lambda _: None
    """Gets a task that has timed out while no engine could sample, and so runs again."""


class GroupSampler:
    journal: Journal | None = None

    def __init__(self, config: RunConfig, scheduler: ElasticScheduler, store: RunStore, engines: EnginePool) -> None:
        self._config, self._scheduler, self._store, self._engines = config, scheduler, store, engines
        self._batch_ids: set[str] = set()
        self._tasks: dict[int, tuple[TaskRow, int]] = {}  # those that run, by the scheduler's number, with their step
        scheduler.send_episodes_to(self._on_episode)

    def recorded(self, row: TaskRow, min_version: int | None = None) -> GroupRecord | None:
        """The task's group in the journal, if that can be used."""
        if not (self.journal and (record := self.journal.latest(row.name)) and record.status["ok"]):
            return None
        return record if _is_recent(record, min_version) else None

    async def sample(self, job: Sampling) -> None:
        scheduler, waited_s = self._scheduler, await self._store.use(_backpressure_s)
        running: dict[int, float] = {}  # when each task was scheduled, by the scheduler's number
        finished: deque[Status] = deque()
        outcomes: list[bool] = []
        deadline: float | None = None

        def start(rows: Sequence[TaskRow], episodes: Mapping[str, dict[int, bytes]]) -> None:
            tasks = [task_for(self._config, row, job.split, job.step, job.samples) for row in rows]
            for row, task in zip(rows, tasks, strict=True):
                task._finished = episodes.get(row.name, {}) if self.journal else None
            numbers = scheduler.schedule(tasks, batch_id, step=job.step) if tasks else []
            running.update(dict.fromkeys(numbers, time.monotonic()))
            self._tasks |= {number: (row, job.step) for number, row in zip(numbers, rows, strict=True)}

        def hand_on(group: Group) -> None:
            nonlocal deadline
            outcomes.append(group.status.ok)
            if len(outcomes) == job.wait_for and any(outcomes):  # failures are quick, and must not crowd out all else
                deadline = clock.now() + self._config.scheduler.over_rollout.wait_after_min
            job.on_group(group)

        async def settle(status: Status) -> None:
            (row, _), started = self._tasks[status.task], running[status.task]
            is_late = not status.ok and (status.timeouts or "TimeoutError" in str(status.message))
            if is_late and await self._store.use(_backpressure_s) > waited_s:
                raise _too_small(job.step)  # going on without such tasks would leave out the longest rollouts
            if status.timeouts and not status.ok and self._engines.had_outage_since(started):
                job.on_rerun(row)
                start([row], {})
            else:
                hand_on(await self._accept(row, job, status))
            del running[status.task], self._tasks[status.task]

        with self._batch_id(job) as batch_id:
            try:
                records = [(row, self.recorded(row, job.min_version)) for row in job.rows]
                rows = [row for row, record in records if not record]
                start(rows, {row.name: await self._episodes(row, job.min_version) for row in rows})
                for row, record in records:
                    if record and (group := await self.restore(row, job.split, job.step, record)):
                        hand_on(group)
                    elif record:
                        start([row], {})
                while running:
                    await self._store.use(lambda _: scheduler.until_finished(batch_id, deadline))
                    finished += scheduler.take(batch_id)
                    if not finished:
                        return
                    while finished:
                        await settle(finished[0])
                        finished.popleft()
            except asyncio.CancelledError:
                with contextlib.suppress(StoreError, OSError):
                    for status in [*finished, *scheduler.take(batch_id)]:
                        if status.ok:
                            await self._accept(self._tasks[status.task][0], job, status)
                raise
            finally:
                for number in running:
                    del self._tasks[number]

    async def restore(self, row: TaskRow, split: Split, step: int, record: GroupRecord) -> Group | None:
        """Put a group of the journal into the store again. None if its record has been damaged."""
        assert self.journal
        if (cells := await self.journal.cells(record)) is None:
            return None
        try:
            rows = (
                await self._store.use(lambda store: store.put_async(cells, global_step=step)) if cells else BatchMeta()
            )
        except TimeoutError:
            raise _too_small(step) from None
        group = group_from(row, split, status_from(record, rows), cells)
        group.record_id, group.resampled, group.is_restored = record.id, record.resampled, True
        return group

    async def _accept(self, row: TaskRow, job: Sampling, status: Status) -> Group:
        if self.journal:
            await self.journal.until_room()
        cells = await self._store.use(lambda store: store._get_cells_async(status.rows))
        group = group_from(row, job.split, status, cells)
        if self.journal:
            earlier = self.journal.latest(row.name)
            group.resampled = earlier.resampled + earlier.status["ok"] if earlier else 0
            self.journal.add_group(record := group_record(group, job.step, cells), cells)
            group.record_id = record.id
        return group

    def _on_episode(self, task: int, episode: FinishedEpisode) -> None:
        if self.journal and task in self._tasks:
            row, step = self._tasks[task]
            record = EpisodeRecord(uuid.uuid4().hex, row.name, row.number, step, episode.versions, episode.rollout)
            self.journal.add_episode(record, episode.data)

    async def _episodes(self, row: TaskRow, min_version: int | None) -> dict[int, bytes]:
        if not (journal := self.journal):
            return {}
        records = [record for record in journal.episodes(row.name) if _is_recent(record, min_version)]
        return {record.rollout: body for record in records if (body := await journal.body(record))}

    @contextlib.contextmanager
    def _batch_id(self, job: Sampling) -> Iterator[str]:
        """An id that no other tasks have. What is left of its tasks after the block is cancelled."""
        names = (f"{job.step}/{job.split}{f'/{number}' if number else ''}" for number in count())
        self._batch_ids.add(batch_id := next(name for name in names if name not in self._batch_ids))
        try:
            yield batch_id
        finally:
            self._batch_ids.remove(batch_id)
            self._scheduler.abort_batch(batch_id)


def _is_recent(record: EpisodeRecord | GroupRecord, min_version: int | None) -> bool:
    return min_version is None or not record.versions or record.versions[0] >= min_version


async def _backpressure_s(store: Client) -> float:
    """How long puts have waited for capacity. Raises if a unit has died, since tasks must not be blamed for that."""
    stats = await store.stats_async()
    if not all(unit.alive for unit in stats.units):
        raise UnavailableError("A storage unit has died.")
    return stats.put_wait_s


def _too_small(step: int) -> RunError:
    return RunError(f"The rows of step {step} don't fit in the store. Raise store.capacity_bytes, and run it again.")
