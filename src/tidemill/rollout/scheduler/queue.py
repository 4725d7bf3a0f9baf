"""Which subtask goes to which runner next. No I/O and no clock of its own.

A subtask is some of a task's rollouts. Every subtask is waiting, running as one attempt, or finished. A task gets its
status when its last subtask finishes. An outcome counts only if its attempt is still running when it comes: that is the
point at which a rollout is committed, so a late or repeated answer changes nothing.

Only an attempt that is known to be at fault is charged a retry. One that is only suspected runs again on a runner of
its own, where a fault can be no other's. So the attempts at a task are bounded, unless others keep breaking its runner.
"""

import heapq
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from tidemill.core.experience import Experience
from tidemill.rollout.config import SchedulerConfig
from tidemill.rollout.messages import BatchId
from tidemill.rollout.results import Outcome, Status, timeout_message
from tidemill.rollout.scheduler.time_limit import TimeLimit
from tidemill.rollout.scheduler.work import Attempt, Priority, QueuedTask, Subtask

# A lost node is no fault of the work on it. But a subtask may be what kills its nodes, or outlast every one. So after
# five losses it gets a runner to itself, and from the tenth each loss counts as a failed attempt.
_LOST_NODES_TO_SUSPECT, LOST_NODES_TO_CHARGE = 5, 10
# Likewise for freezes, since a workflow can stop its own runner, or hang while something else keeps freezing.
_FREEZES_TO_SUSPECT, FREEZES_TO_CHARGE = 5, 10
# An attempt that was held up for more than this share of its time is not judged by how it has ended.
_HELD_UP_SHARE = 0.1
# A runner that is cut off from a sound store rests while others can work. A subtask fails once it has met so many.
_REST_S, CUT_OFFS_TO_FAIL = 60.0, 5


@dataclass
class _QueuedBatch:
    unfinished: int = 0
    waiting: set[Priority] = field(default_factory=set)
    running: set[int] = field(default_factory=set)
    finished: list[QueuedTask] = field(default_factory=list)


@dataclass
class _RunnerLoad:
    attempts: dict[int, Attempt] = field(default_factory=dict)  # cancelled ones too, until they have ended
    cancelled: int = 0
    assigned: int = 0
    is_closed: bool = False
    rests_until: float = -math.inf


class Queue:
    def __init__(self, config: SchedulerConfig) -> None:
        self._config = config
        self._batches: dict[BatchId, _QueuedBatch] = {}
        self._runners: dict[int, _RunnerLoad] = {}  # only ready runners
        self._task_numbers, self._attempt_ids = count(), count()
        # Heaps of the subtasks that wait. They may still hold cancelled ones.
        self._exclusive: list[Priority] = []
        self._shared: list[Priority] = []
        self.waiting: dict[Priority, Subtask] = {}
        self.running: dict[int, Attempt] = {}  # oldest first
        self.limit = TimeLimit(config)
        self.finished_tasks = 0
        self.training_tasks = 0
        """How many training tasks have succeeded."""
        self.training_seconds = 0.0

    def add(
        self, batch: BatchId, payload: Any, group_size: int, *, step: int | None, is_async: bool, is_eval: bool = False
    ) -> int:
        """Returns the task's number."""
        task = QueuedTask(batch, step, next(self._task_numbers), group_size, payload, is_async, is_eval)
        if batch not in self._batches:
            self._batches[batch] = _QueuedBatch()
        self._batches[batch].unfinished += 1
        size = self._config.max_repeat_times_per_runner or group_size
        for first in range(0, group_size, size):
            task.open_subtasks += 1
            self._enqueue(Subtask(task, tuple(range(first, min(first + size, group_size))), exclusive=not is_async))
        return task.number

    def assign(self, now: float) -> list[Attempt]:
        """Start all that can start: in order of priority, each on the runner with the least to do."""
        if not self.waiting:
            self._exclusive, self._shared = [], []
            return []
        runners = {n: r for n, r in self._runners.items() if r.rests_until <= now and self._may_take_more(r)}
        runners = runners or self._runners
        # A runner that has yet to end a cancelled attempt may be stuck, so it is the last choice.
        free = [(bool(r.cancelled), len(r.attempts), number) for number, r in runners.items() if self._is_free(r)]
        heapq.heapify(free)
        started, heaps = [], [self._exclusive, self._shared]
        while free and (tops := [heap for heap in heaps if self._has_waiting(heap)]):
            heap = min(tops, key=lambda heap: heap[0])
            may_be_stuck, load, number = heapq.heappop(free)
            if heap is self._exclusive and load:
                # No runner is idle. This one is left to empty, while the others go on with work that can share.
                heaps = [self._shared]
                continue
            started.append(self._start(heapq.heappop(heap), number, now))
            if self._is_free(self._runners[number]):
                heapq.heappush(free, (may_be_stuck, load + 1, number))
        return started

    def finish(self, runner: int, attempt_id: int, outcome: Outcome | None) -> bool:
        """Take an attempt's outcome, and have its failed rollouts retried. Returns False if it is no longer wanted.

        A cancelled attempt needs no outcome.
        """
        if runner not in self._runners or (attempt := self._runners[runner].attempts.get(attempt_id)) is None:
            return False
        self._end(attempt)
        if attempt.cancelled is not None:
            return False
        assert outcome is not None
        subtask, task = attempt.subtask, attempt.subtask.task
        task.outcomes.append(outcome)
        was_held_up = attempt.held_up_s > _HELD_UP_SHARE * outcome.seconds
        task.was_held_up |= was_held_up
        if outcome.failed_rollouts:
            subtask.rollouts = tuple(outcome.failed_rollouts)
            subtask.freezes += was_held_up
            if outcome.lost_store or (was_held_up and not outcome.dropped and subtask.freezes < FREEZES_TO_CHARGE):
                outcome.timed_out = False
                self._requeue_uncharged(subtask, exclusive=False)
                return True
            if outcome.loop_blocked and not subtask.exclusive:
                outcome.timed_out = False
                self._requeue_uncharged(subtask, exclusive=True)
                return True
            if outcome.timed_out and not task.is_eval:
                self.limit.timed_out(task.number, attempt.limit)
        task.attempts = max(task.attempts, subtask.failures + 1)
        if outcome.failed_rollouts and not outcome.dropped and subtask.failures < self._config.max_retry_times:
            subtask.failures += 1
            self._enqueue(subtask)
        else:
            self._finish_subtask(task, outcome)
        return True

    def hold_up(self, seconds: float, runner: int | None = None) -> None:
        """For so long, the attempts on that runner, or on all, may have been unable to go on."""
        for attempt in self.running.values() if runner is None else self.attempts_on(runner):
            attempt.held_up_s += seconds

    def cut_off(self, attempt: Attempt, failure: Outcome, now: float) -> None:
        """The attempt has ended for a lost store, which has since proved sound. Nothing was assigned in between."""
        if runner := self._runners.get(attempt.runner):
            runner.rests_until = now + _REST_S
        subtask, task = attempt.subtask, attempt.subtask.task
        subtask.cut_offs += 1
        if subtask.cut_offs >= CUT_OFFS_TO_FAIL and subtask.priority in self.waiting:  # or it has been cancelled
            del self.waiting[subtask.priority]
            self._batches[task.batch].waiting.remove(subtask.priority)
            task.attempts = max(task.attempts, subtask.failures + 1)
            task.interruptions -= 1
            self._finish_subtask(task, failure)

    def runner_ready(self, runner: int) -> None:
        self._runners[runner] = _RunnerLoad()

    def runner_died(self, runner: int, error: str) -> None:
        """An attempt that had the runner to itself has failed. Several that shared it are all suspects."""
        attempts = self.attempts_on(runner)
        for attempt in attempts:
            if len(attempts) == 1:
                self._charge(attempt, attempt.failure(error))
            else:
                self._interrupt(attempt, exclusive=True)
        self._runners.pop(runner, None)

    def runner_froze(self, runner: int) -> None:
        """What was on the runner runs again, and is charged no retry."""
        for attempt in self.attempts_on(runner):
            attempt.subtask.freezes += 1
            error = "Its runner freezes again and again. Does it send SIGSTOP?"
            self._lose(attempt, attempt.subtask.freezes, _FREEZES_TO_SUSPECT, FREEZES_TO_CHARGE, error)
        self._runners.pop(runner, None)

    def runner_stuck(self, runner: int, culprit: int | None, stack: str, now: float) -> None:
        """The runner is given up because of the attempt `culprit`, or of any of them if that isn't known."""
        attempts = self.attempts_on(runner)
        if culprit is None and len(attempts) == 1:
            culprit = attempts[0].id
        for attempt in attempts:
            if attempt.id == culprit and (seconds := now - attempt.started) >= attempt.limit:
                error = timeout_message(attempt.limit, stack)
                self._charge(attempt, attempt.failure(error, timed_out=True, seconds=seconds))
            else:
                self._interrupt(attempt, exclusive=culprit in (None, attempt.id))
        self._runners.pop(runner, None)

    def runner_left(self, runner: int) -> None:
        """The runner is gone by our own choice, so nothing on it is a suspect."""
        for attempt in self.attempts_on(runner):
            self._interrupt(attempt, exclusive=False)
        self._runners.pop(runner, None)

    def close_runner(self, runner: int) -> None:
        """Assign nothing more to the runner."""
        self._runners[runner].is_closed = True

    def node_left(self, runner: int) -> None:
        """The runner goes with its node. What is still on it runs again, and is charged no retry."""
        for attempt in self.attempts_on(runner):
            subtask = attempt.subtask
            subtask.lost_nodes += 1
            causes = "It may need longer than a block lasts, or more memory than a node has."
            error = f"Its node has left {subtask.lost_nodes} times. {causes}"
            self._lose(attempt, subtask.lost_nodes, _LOST_NODES_TO_SUSPECT, LOST_NODES_TO_CHARGE, error)
        self._runners.pop(runner, None)

    def slots(self) -> int:
        """The slots that the waiting and running subtasks would take. An exclusive one takes all of a runner's."""
        subtasks = [*self.waiting.values(), *(attempt.subtask for attempt in self.running.values())]
        return sum(self._config.max_concurrent_tasks if subtask.exclusive else 1 for subtask in subtasks)

    def attempts_on(self, runner: int) -> list[Attempt]:
        return list(self._runners[runner].attempts.values()) if runner in self._runners else []

    def is_idle(self, runner: int) -> bool:
        return not self._runners[runner].attempts

    def is_exhausted(self, runner: int) -> bool:
        """Whether the runner has ended all the attempts that it will ever get."""
        return self.is_idle(runner) and not self._may_take_more(self._runners[runner])

    def counts(self, batch: BatchId) -> tuple[int, int]:
        """How many of the batch's tasks have a result to take, and how many have yet to finish."""
        found = self._batches.get(batch)
        return (len(found.finished), found.unfinished) if found else (0, 0)

    def take(self, batch: BatchId) -> tuple[list[Status], list[Experience]]:
        """The results so far, in the order scheduled. Each is handed out once."""
        found = self._batches.get(batch, _QueuedBatch())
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
                self._batches[batch] = _QueuedBatch(finished=found.finished)
            for priority in found.waiting:
                del self.waiting[priority]
            for attempt in map(self.running.pop, found.running):
                attempt.cancelled = now
                self._runners[attempt.runner].cancelled += 1
                stopped.append(attempt)
        return stopped

    def _enqueue(self, subtask: Subtask) -> None:
        self.waiting[priority := subtask.priority] = subtask
        self._batches[subtask.task.batch].waiting.add(priority)
        heapq.heappush(self._exclusive if subtask.exclusive else self._shared, priority)

    def _has_waiting(self, heap: list[Priority]) -> bool:
        """Also drops the cancelled subtasks from the heap's top."""
        while heap and heap[0] not in self.waiting:
            heapq.heappop(heap)
        return bool(heap)

    def _is_free(self, runner: _RunnerLoad) -> bool:
        """Whether the runner can take another subtask that isn't exclusive."""
        load = len(runner.attempts)
        if load >= self._config.max_concurrent_tasks or not self._may_take_more(runner):
            return False
        return load != 1 or not next(iter(runner.attempts.values())).subtask.exclusive

    def _may_take_more(self, runner: _RunnerLoad) -> bool:
        return not runner.is_closed and runner.assigned != self._config.max_tasks_per_runner

    def _start(self, priority: Priority, runner: int, now: float) -> Attempt:
        subtask = self.waiting.pop(priority)
        attempt = Attempt(next(self._attempt_ids), subtask, runner, now, self.limit.seconds)
        self.running[attempt.id] = self._runners[runner].attempts[attempt.id] = attempt
        self._runners[runner].assigned += 1
        batch = self._batches[subtask.task.batch]
        batch.waiting.remove(priority)
        batch.running.add(attempt.id)
        return attempt

    def _end(self, attempt: Attempt) -> None:
        del self._runners[attempt.runner].attempts[attempt.id]
        if attempt.cancelled is None:
            del self.running[attempt.id]
            self._batches[attempt.subtask.task.batch].running.remove(attempt.id)
        else:
            self._runners[attempt.runner].cancelled -= 1

    def _lose(self, attempt: Attempt, losses: int, to_suspect: int, to_charge: int, error: str) -> None:
        """Its subtask has now been lost so often in one way. The more often, the likelier it is the cause."""
        if losses < to_charge:
            self._interrupt(attempt, exclusive=losses >= to_suspect)
        else:
            self._charge(attempt, attempt.failure(error))

    def _charge(self, attempt: Attempt, failure: Outcome) -> None:
        attempt.subtask.exclusive = True  # it has cost a runner, and may again
        self.finish(attempt.runner, attempt.id, failure)

    def _interrupt(self, attempt: Attempt, *, exclusive: bool) -> None:
        self._end(attempt)
        if attempt.cancelled is None:
            self._requeue_uncharged(attempt.subtask, exclusive=exclusive)

    def _requeue_uncharged(self, subtask: Subtask, *, exclusive: bool) -> None:
        subtask.exclusive |= exclusive
        subtask.task.interruptions += 1
        self._enqueue(subtask)

    def _finish_subtask(self, task: QueuedTask, outcome: Outcome) -> None:
        """One of the task's subtasks has had its last attempt."""
        if outcome.failed_rollouts:
            task.failure = task.failure or outcome
        task.open_subtasks -= 1
        if task.open_subtasks:
            return
        task.payload = None
        self._batches[task.batch].unfinished -= 1
        self._batches[task.batch].finished.append(task)
        self.finished_tasks += 1
        if not task.failure and not task.is_eval:
            # A limit is for one attempt, so it learns from the longest that ended in its own time.
            times = [each.seconds for each in task.outcomes if not each.timed_out and not each.loop_blocked]
            self.training_tasks += 1
            self.training_seconds += sum(times)
            if not task.was_held_up:
                self.limit.succeeded(task.number, max(times, default=outcome.seconds))
