"""The journal as the event loop uses it. One thread does all its I/O, in order, and nobody waits for a write.

Since records reach the file in order, any part of it from the start is a state that the run has been in.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from tidemill.core.process.waiting import in_thread
from tidemill.run.folder.run_folder import Progress
from tidemill.run.journal.file import JournalFile
from tidemill.run.journal.records import EpisodeRecord, GroupRecord, Record, StepRecord, not_covered, usable
from tidemill.store.codec.columns import Cells

# If the disk is slower than the sampling, groups wait here, in the driver's memory.
_MOST_QUEUED_BYTES = 256 * 2**20
# So much more since the last checkpoint calls for another. Each group has an entry in the driver's memory.
_LARGE_BYTES, _LARGE_GROUPS = 8 * 2**30, 100_000


class Journal:
    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        self.path, self._warn = path, warn
        self._file, self._thread = JournalFile(path), ThreadPoolExecutor(1, "journal")
        self._groups: dict[str, GroupRecord] = {}  # by id
        self._latest: dict[str, GroupRecord] = {}  # by task
        self._episodes: dict[str, dict[int, EpisodeRecord]] = {}  # by task and rollout, until their group has finished
        self._steps: dict[int, StepRecord] = {}
        self._writes: deque[tuple[Future[None], int]] = deque()  # with their sizes
        self._queued_bytes = self._submitted = 0
        self._new_bytes = self._new_groups = 0  # since it was last trimmed
        self._error: Exception | None = None

    async def open(self, checkpoint: Progress, steps: int) -> dict[str, int]:
        """Returns how many steps it can replay, and how many finished groups and episodes it has besides."""
        found, damaged_bytes = await asyncio.wrap_future(self._thread.submit(self._file.scan))
        if damaged_bytes:
            self._warn_of_damage()
        self._remember(kept := usable(found, checkpoint, steps))
        # Or a record that is left out now could pass for a good one, once the run has got to its step again.
        if damaged_bytes or len(kept) < len(found):
            self._write(lambda: self._file.keep_only(kept))
        members = {member.id for step in self._steps.values() for member in step.members}
        groups = sum(each.id not in members for each in self._latest.values())
        return {"step": len(self._steps), "group": groups, "episode": sum(map(len, self._episodes.values()))}

    async def close(self) -> None:
        """Wait until all is on the disk."""
        self._thread.submit(self._file.close)
        await in_thread(self._thread.shutdown)

    def check(self) -> None:
        """Raises if a write has failed."""
        if self._error:
            raise self._error

    @property
    def is_large(self) -> bool:
        return self._new_bytes > _LARGE_BYTES or self._new_groups > _LARGE_GROUPS

    def step(self, step: int) -> StepRecord | None:
        return self._steps.get(step)

    def group(self, record_id: str) -> GroupRecord:
        return self._groups[record_id]

    def latest(self, task: str) -> GroupRecord | None:
        return self._latest.get(task)

    def episodes(self, task: str) -> list[EpisodeRecord]:
        return list(self._episodes.get(task, {}).values())

    def add_episode(self, record: EpisodeRecord, data: bytes) -> None:
        """While the disk is behind, it is left out, since its runner can't be made to wait."""
        if self._has_room():
            self._index(record)
            self._write(lambda: self._file.append(record, [memoryview(data)]), len(data))

    def add_group(self, record: GroupRecord, cells: Mapping[str, Cells]) -> None:
        self._index(record)
        self._new_groups += 1
        body = [cells[name].values.data for name in record.fields]
        self._write(lambda: self._file.append(record, body), sum(each.nbytes for each in body))

    def add_step(self, record: StepRecord) -> None:
        self._index(record)
        self._write(lambda: self._file.append(record, []))

    def trim(self, checkpoint: Progress) -> None:
        """Remove what the checkpoint covers, which must be on the disk."""
        episodes = [each for its in self._episodes.values() for each in its.values()]
        records: list[Record] = [*self._groups.values(), *self._steps.values(), *episodes]
        self._remember(kept := list(not_covered(records, checkpoint)))
        self._new_bytes = self._new_groups = 0
        self._write(lambda: self._file.keep_only(kept))

    async def until_room(self) -> None:
        """Before a group is read from the store, to be added."""
        while not self._has_room():
            await asyncio.shield(asyncio.wrap_future(self._writes[0][0]))
        self.check()

    async def body(self, record: Record) -> bytes | None:
        """None if the record has been damaged."""
        body = await asyncio.wrap_future(self._thread.submit(self._file.body, record))
        self.check()
        if body is None:
            self._warn_of_damage()
        return body

    async def cells(self, record: GroupRecord) -> dict[str, Cells] | None:
        """The group's rows. None if its record has been damaged."""
        if (body := await self.body(record)) is None:
            del self._groups[record.id], self._latest[record.task]
            return None
        bounds = pairwise(accumulate((sum(sizes) for _, sizes in record.fields.values()), initial=0))
        return {
            name: Cells(kind, sizes, np.frombuffer(body[start:end], np.uint8))
            for (name, (kind, sizes)), (start, end) in zip(record.fields.items(), bounds, strict=True)
        }

    def _remember(self, kept: list[Record]) -> None:
        self._groups, self._latest, self._episodes, self._steps = {}, {}, {}, {}
        for record in kept:
            self._index(record)

    def _index(self, record: Record) -> None:
        if isinstance(record, StepRecord):
            self._steps[record.step] = record
        elif isinstance(record, EpisodeRecord):
            self._episodes.setdefault(record.task, {})[record.rollout] = record
        else:
            self._groups[record.id] = self._latest[record.task] = record
            if record.status["ok"]:
                self._episodes.pop(record.task, None)

    def _has_room(self) -> bool:
        while self._writes and self._writes[0][0].done():
            self._queued_bytes -= self._writes.popleft()[1]
        return self._queued_bytes <= _MOST_QUEUED_BYTES

    def _write(self, change: Callable[[], None], size: int = 0) -> None:
        def write() -> None:
            if self._error:  # what follows a torn record would make it no longer the last
                return
            try:
                change()
                if number == self._submitted:  # one sync serves all that have queued up
                    self._file.sync()
            except Exception as error:
                self._error = error

        self._submitted = number = self._submitted + 1
        self._writes.append((self._thread.submit(write), size))
        self._queued_bytes += size
        self._new_bytes += size

    def _warn_of_damage(self) -> None:
        self._warn(f"{self.path} is cut short or damaged. The groups that are lost with that are sampled again.")
