"""Which piece of which task goes to which runner next. No I/O and no clock of its own.

A piece is some of a task's runs. Every piece is waiting, running as one attempt, or finished. A task gets its status
when its last piece finishes. An outcome counts only if its attempt is still running when it comes: that is the point
at which a run is committed, so a late or repeated answer changes nothing.
"""

import heapq
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from tidemill.core.experience import Experience
from tidemill.rollout.config import SchedulerConfig
from tidemill.rollout.results import Outcome, Status, summarise

BatchId = int | str


@dataclass(eq=False)
class QueuedTask:
    batch: BatchId
    number: int
    runs: int
    payload: Any
    """For the runner. The queue doesn't look inside."""
    is_async: bool
    open_pieces: int = 0
    attempts: int = 0
    outcomes: list[Outcome] = field(default_factory=list)
    failure: Outcome | None = None


@dataclass(frozen=True)
class Piece:
    task: QueuedTask
    runs: tuple[int, ...]
    alone: bool
    """It needs a runner to itself."""
    failures: int = 0


@dataclass(frozen=True)
class Attempt:
    id: int
    piece: Piece
    runner: int


@dataclass
class _Batch:
    unfinished: set[QueuedTask] = field(default_factory=set)
    finished: list[QueuedTask] = field(default_factory=list)


class Queue:
    def __init__(self, config: SchedulerConfig) -> None:
        self._config = config
        self._batches: dict[BatchId, _Batch] = {}
        self._runners: dict[int, dict[int, Attempt]] = {}  # those that are ready, with their attempts
        self._task_numbers, self._attempt_ids = count(), count()
        self.waiting: list[tuple[tuple[float, str, int, int], Piece]] = []  # a heap
        self.running: dict[int, Attempt] = {}
        self.finished_tasks = 0

    def add(self, batch: BatchId, payload: Any, runs: int, is_async: bool) -> None:
        task = QueuedTask(batch, next(self._task_numbers), runs, payload, is_async)
        self._batches.setdefault(batch, _Batch()).unfinished.add(task)
        size = self._config.max_repeat_times_per_runner or runs
        for first in range(0, runs, size):
            task.open_pieces += 1
            self._wait(Piece(task, tuple(range(first, min(first + size, runs))), alone=not is_async))

    def assign(self) -> list[Attempt]:
        """Start all that can start: lowest batch first, each on the runner with the least to do."""
        started = []
        while self.waiting and (runner := self._runner_for(self.waiting[0][1])) is not None:
            attempt = Attempt(next(self._attempt_ids), heapq.heappop(self.waiting)[1], runner)
            self.running[attempt.id] = self._runners[runner][attempt.id] = attempt
            started.append(attempt)
        return started

    def finish(self, attempt_id: int, outcome: Outcome) -> bool:
        """Accept an attempt's outcome, and have its failed runs tried again. False if it comes too late."""
        if attempt_id not in self.running:
            return False
        piece = self._end(attempt_id)
        task = piece.task
        task.attempts = max(task.attempts, piece.failures + 1)
        task.outcomes.append(outcome)
        if outcome.failed_runs and not outcome.dropped and piece.failures < self._config.max_retry_times:
            self._wait(replace(piece, runs=tuple(outcome.failed_runs), failures=piece.failures + 1))
            return True
        if outcome.failed_runs:
            task.failure = task.failure or outcome
        task.open_pieces -= 1
        if not task.open_pieces:
            self._batches[task.batch].unfinished.remove(task)
            self._batches[task.batch].finished.append(task)
            self.finished_tasks += 1
        return True

    def runner_ready(self, runner: int) -> None:
        self._runners[runner] = {}

    def runner_lost(self, runner: int, reason: str) -> None:
        """A runner is gone. An attempt that had it to itself has failed.

        Where several shared it, none is charged, and each runs again alone: then only the one to blame fails.
        """
        attempts = list(self._runners.get(runner, {}).values())
        for attempt in attempts:
            if len(attempts) == 1:
                self.finish(attempt.id, Outcome(list(attempt.piece.runs), reason))
            else:
                self._wait(replace(self._end(attempt.id), alone=True))
        self._runners.pop(runner, None)

    def counts(self, batch: BatchId) -> tuple[int, int]:
        """How many of the batch's tasks have a result to take, and how many have yet to finish."""
        found = self._batches.get(batch, _Batch())
        return len(found.finished), len(found.unfinished)

    def take(self, batch: BatchId) -> tuple[list[Status], list[Experience]]:
        """The results so far, in the order scheduled. Each is handed out once."""
        found = self._batches.get(batch, _Batch())
        tasks, found.finished = sorted(found.finished, key=lambda task: task.number), []
        if not found.unfinished:
            self._batches.pop(batch, None)
        statuses = [summarise(task.number, task.runs, task.attempts, task.outcomes, task.failure) for task in tasks]
        experiences = [
            experience
            for task in tasks
            if not task.failure
            for experience in sorted((e for each in task.outcomes for e in each.experiences), key=lambda e: e.eid.run)
        ]
        return statuses, experiences

    def cancel(self, batches: Sequence[BatchId] | None = None) -> list[Attempt]:
        """Forget the unfinished tasks of some batches, or of all. Returns the attempts that must be stopped."""
        tasks: set[QueuedTask] = set()
        for batch in self._batches.keys() & (self._batches if batches is None else batches):
            tasks |= self._batches[batch].unfinished
            self._batches[batch].unfinished = set()
            if not self._batches[batch].finished:
                del self._batches[batch]
        if not tasks:
            return []
        self.waiting = [entry for entry in self.waiting if entry[1].task not in tasks]
        heapq.heapify(self.waiting)
        stopped = [attempt for attempt in self.running.values() if attempt.piece.task in tasks]
        for attempt in stopped:
            self._end(attempt.id)
        return stopped

    def _wait(self, piece: Piece) -> None:
        batch = piece.task.batch
        step = step_of(batch)
        rank = (float("inf") if step is None else step, str(batch), piece.task.number, piece.runs[0])
        heapq.heappush(self.waiting, (rank, piece))

    def _end(self, attempt_id: int) -> Piece:
        attempt = self.running.pop(attempt_id)
        del self._runners[attempt.runner][attempt_id]
        return attempt.piece

    def _runner_for(self, piece: Piece) -> int | None:
        limit = 1 if piece.alone else self._config.max_concurrent_tasks
        loads = [
            (len(attempts), runner)
            for runner, attempts in self._runners.items()
            if len(attempts) < limit and not (attempts and next(iter(attempts.values())).piece.alone)
        ]
        return min(loads)[1] if loads else None


def step_of(batch: BatchId) -> int | None:
    """The number that a batch id is or starts with: 3 for "3/eval"."""
    match = re.match(r"-?\d+", str(batch))
    return int(match[0]) if match else None
