"""Which piece of which task goes to which runner next. No I/O and no clock of its own.

A piece is some of a task's runs. Every piece is waiting, running as one attempt, or finished. A task gets its status
when its last piece finishes. An outcome counts only if its attempt is still running when it comes: that is the point
at which a run is committed, so a late or repeated answer changes nothing.

Only an attempt that is known to be at fault is charged a retry. One that may be runs again alone, where it will be
known. So the attempts at a task are bounded, unless others keep breaking its runner.
"""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from tidemill.core.experience import Experience
from tidemill.rollout.config import SchedulerConfig
from tidemill.rollout.results import Outcome, Status, timed_out
from tidemill.rollout.scheduler.time_limit import TimeLimit
from tidemill.rollout.scheduler.work import Attempt, BatchId, Piece, QueuedTask, Rank

# A node's leaving is no fault of the work on it. But a piece may be what kills its nodes, or outlast every one.
_LOST_NODES_TO_SUSPECT, LOST_NODES_TO_CHARGE = 5, 10


@dataclass
class _Batch:
    unfinished: int = 0
    waiting: set[Rank] = field(default_factory=set)
    running: set[int] = field(default_factory=set)
    finished: list[QueuedTask] = field(default_factory=list)


@dataclass
class _Runner:
    attempts: dict[int, Attempt] = field(default_factory=dict)  # cancelled ones too, until they have ended
    cancelled: int = 0
    given: int = 0
    is_closed: bool = False


class Queue:
    def __init__(self, config: SchedulerConfig) -> None:
        self._config = config
        self._batches: dict[BatchId, _Batch] = {}
        self._runners: dict[int, _Runner] = {}  # those that are ready
        self._task_numbers, self._attempt_ids = count(), count()
        # Heaps of the pieces that wait. A cancelled one is dropped only when it comes to the top.
        self._alone: list[Rank] = []
        self._sharing: list[Rank] = []
        self.waiting: dict[Rank, Piece] = {}
        self.running: dict[int, Attempt] = {}  # oldest first
        self.limit = TimeLimit(config)
        self.finished_tasks = 0
        self.training_tasks = 0
        """How many have succeeded."""
        self.training_seconds = 0.0

    def add(
        self, batch: BatchId, payload: Any, runs: int, *, step: int | None, is_async: bool, is_eval: bool = False
    ) -> int:
        """Returns the task's number."""
        task = QueuedTask(batch, step, next(self._task_numbers), runs, payload, is_async, is_eval)
        if batch not in self._batches:
            self._batches[batch] = _Batch()
        self._batches[batch].unfinished += 1
        size = self._config.max_repeat_times_per_runner or runs
        for first in range(0, runs, size):
            task.open_pieces += 1
            self._wait(Piece(task, tuple(range(first, min(first + size, runs))), alone=not is_async))
        return task.number

    def assign(self, now: float) -> list[Attempt]:
        """Start all that can start: lowest batch first, each on the runner with the least to do."""
        if not self.waiting:
            self._alone, self._sharing = [], []
            return []
        # A runner that has yet to end a cancelled attempt may be stuck, so it is the last choice.
        free = [(bool(r.cancelled), len(r.attempts), number) for number, r in self._runners.items() if self._is_free(r)]
        heapq.heapify(free)
        started, heaps = [], [self._alone, self._sharing]
        while free and (tops := [heap for heap in heaps if self._has_top(heap)]):
            heap = min(tops, key=lambda heap: heap[0])
            doubtful, load, number = heapq.heappop(free)
            if heap is self._alone and load:
                # No runner is idle. This one is left to empty, while the others go on with work that can share.
                heaps = [self._sharing]
                continue
            started.append(self._start(heapq.heappop(heap), number, now))
            if self._is_free(self._runners[number]):
                heapq.heappush(free, (doubtful, load + 1, number))
        return started

    def finish(self, runner: int, attempt_id: int, outcome: Outcome | None) -> bool:
        """Take an attempt's outcome, and have its failed runs tried again. False if it is no longer wanted.

        A cancelled attempt needs no outcome.
        """
        if runner not in self._runners or (attempt := self._runners[runner].attempts.get(attempt_id)) is None:
            return False
        self._end(attempt)
        if attempt.cancelled is not None:
            return False
        assert outcome is not None
        piece, task = attempt.piece, attempt.piece.task
        task.outcomes.append(outcome)
        if outcome.failed_runs:
            piece.runs = tuple(outcome.failed_runs)
            if outcome.held_up and not piece.alone:
                outcome.timed_out = False
                self._excuse(piece, alone=True)
                return True
            if outcome.timed_out and not task.is_eval:
                self.limit.timed_out(task.number, attempt.limit)
        task.attempts = max(task.attempts, piece.failures + 1)
        if outcome.failed_runs and not outcome.dropped and piece.failures < self._config.max_retry_times:
            piece.failures += 1
            self._wait(piece)
        else:
            self._close(task, outcome)
        return True

    def runner_ready(self, runner: int) -> None:
        self._runners[runner] = _Runner()

    def runner_died(self, runner: int, error: str) -> None:
        """An attempt that had the runner to itself has failed. Several that shared it are all suspects."""
        attempts = self.attempts_on(runner)
        for attempt in attempts:
            if len(attempts) == 1:
                self._charge(attempt, Outcome(list(attempt.piece.runs), error))
            else:
                self._interrupt(attempt, alone=True)
        self._runners.pop(runner, None)

    def runner_stuck(self, runner: int, culprit: int | None, where: str, now: float) -> None:
        """The runner is given up because of the attempt `culprit`, or of any of them if that isn't known."""
        attempts = self.attempts_on(runner)
        if culprit is None and len(attempts) == 1:
            culprit = attempts[0].id
        for attempt in attempts:
            if attempt.id == culprit and (seconds := now - attempt.started) >= attempt.limit:
                error = timed_out(attempt.limit, where)
                self._charge(attempt, Outcome(list(attempt.piece.runs), error, timed_out=True, seconds=seconds))
            else:
                self._interrupt(attempt, alone=culprit in (None, attempt.id))
        self._runners.pop(runner, None)

    def runner_left(self, runner: int) -> None:
        """The runner is gone by our own choice, so nothing on it is a suspect."""
        for attempt in self.attempts_on(runner):
            self._interrupt(attempt, alone=False)
        self._runners.pop(runner, None)

    def close_runner(self, runner: int) -> None:
        """It is given nothing more."""
        self._runners[runner].is_closed = True

    def node_left(self, runner: int) -> None:
        """The runner goes with its node. What is still on it runs again, and is charged no retry."""
        for attempt in self.attempts_on(runner):
            piece = attempt.piece
            piece.lost_nodes += 1
            if piece.lost_nodes < LOST_NODES_TO_CHARGE:
                self._interrupt(attempt, alone=piece.lost_nodes >= _LOST_NODES_TO_SUSPECT)
            else:
                causes = "It may need longer than a block lasts, or more memory than a node has."
                self._charge(
                    attempt, Outcome(list(piece.runs), f"Its node has left {piece.lost_nodes} times. {causes}")
                )
        self._runners.pop(runner, None)

    def slots(self) -> int:
        """That the pieces which wait or run would take. One that needs a runner to itself takes all of a runner's."""
        pieces = [*self.waiting.values(), *(attempt.piece for attempt in self.running.values())]
        return sum(self._config.max_concurrent_tasks if piece.alone else 1 for piece in pieces)

    def attempts_on(self, runner: int) -> list[Attempt]:
        return list(self._runners[runner].attempts.values()) if runner in self._runners else []

    def is_idle(self, runner: int) -> bool:
        return not self._runners[runner].attempts

    def is_spent(self, runner: int) -> bool:
        """It has ended all the attempts that it will ever be given."""
        return self.is_idle(runner) and not self._may_take_more(self._runners[runner])

    def counts(self, batch: BatchId) -> tuple[int, int]:
        """How many of the batch's tasks have a result to take, and how many have yet to finish."""
        found = self._batches.get(batch)
        return (len(found.finished), found.unfinished) if found else (0, 0)

    def take(self, batch: BatchId) -> tuple[list[Status], list[Experience]]:
        """The results so far, in the order scheduled. Each is handed out once."""
        found = self._batches.get(batch, _Batch())
        tasks, found.finished = sorted(found.finished, key=lambda task: task.number), []
        if not found.unfinished:
            self._batches.pop(batch, None)
        return [task.status for task in tasks], [each for task in tasks for each in task.experiences]

    def cancel(self, batches: Iterable[BatchId] | None, now: float) -> list[Attempt]:
        """Forget the unfinished tasks of some batches, or of all. Returns the attempts that must be stopped."""
        stopped = []
        for batch in list(self._batches if batches is None else batches):
            if (found := self._batches.pop(batch, None)) is None:
                continue
            if found.finished:
                self._batches[batch] = _Batch(finished=found.finished)
            for rank in found.waiting:
                del self.waiting[rank]
            for attempt in map(self.running.pop, found.running):
                attempt.cancelled = now
                self._runners[attempt.runner].cancelled += 1
                stopped.append(attempt)
        return stopped

    def _wait(self, piece: Piece) -> None:
        self.waiting[rank := piece.rank] = piece
        self._batches[piece.task.batch].waiting.add(rank)
        heapq.heappush(self._alone if piece.alone else self._sharing, rank)

    def _has_top(self, heap: list[Rank]) -> bool:
        while heap and heap[0] not in self.waiting:
            heapq.heappop(heap)
        return bool(heap)

    def _is_free(self, runner: _Runner) -> bool:
        """It can take a piece that shares."""
        load = len(runner.attempts)
        if load >= self._config.max_concurrent_tasks or not self._may_take_more(runner):
            return False
        return load != 1 or not next(iter(runner.attempts.values())).piece.alone

    def _may_take_more(self, runner: _Runner) -> bool:
        return not runner.is_closed and runner.given != self._config.max_tasks_per_runner

    def _start(self, rank: Rank, runner: int, now: float) -> Attempt:
        piece = self.waiting.pop(rank)
        attempt = Attempt(next(self._attempt_ids), piece, runner, now, self.limit.seconds)
        self.running[attempt.id] = self._runners[runner].attempts[attempt.id] = attempt
        self._runners[runner].given += 1
        batch = self._batches[piece.task.batch]
        batch.waiting.remove(rank)
        batch.running.add(attempt.id)
        return attempt

    def _end(self, attempt: Attempt) -> None:
        del self._runners[attempt.runner].attempts[attempt.id]
        if attempt.cancelled is None:
            del self.running[attempt.id]
            self._batches[attempt.piece.task.batch].running.remove(attempt.id)
        else:
            self._runners[attempt.runner].cancelled -= 1

    def _charge(self, attempt: Attempt, failure: Outcome) -> None:
        attempt.piece.alone = True  # it has cost a runner, and may again
        self.finish(attempt.runner, attempt.id, failure)

    def _interrupt(self, attempt: Attempt, *, alone: bool) -> None:
        self._end(attempt)
        if attempt.cancelled is None:
            self._excuse(attempt.piece, alone=alone)

    def _excuse(self, piece: Piece, *, alone: bool) -> None:
        piece.alone |= alone
        piece.task.interruptions += 1
        self._wait(piece)

    def _close(self, task: QueuedTask, outcome: Outcome) -> None:
        """One of the task's pieces has had its last attempt."""
        if outcome.failed_runs:
            task.failure = task.failure or outcome
        task.open_pieces -= 1
        if task.open_pieces:
            return
        task.payload = None
        self._batches[task.batch].unfinished -= 1
        self._batches[task.batch].finished.append(task)
        self.finished_tasks += 1
        if not task.failure and not task.is_eval:
            # A limit is for one attempt, so it learns from the longest that ended in its own time.
            times = [each.seconds for each in task.outcomes if not each.timed_out and not each.held_up]
            self.training_tasks += 1
            self.training_seconds += sum(times)
            self.limit.succeeded(task.number, max(times, default=outcome.seconds))
