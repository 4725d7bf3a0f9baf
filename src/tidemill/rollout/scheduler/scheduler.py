"""The scheduler as its callers see it: the queue, which decides, joined to the runner pool, which acts.

All its methods belong to the event loop on which `start` was awaited.
"""

import asyncio
import contextlib
import copy
import re
from collections.abc import Callable, Iterable, Sequence, Sized
from itertools import islice
from typing import Any

from tidemill.core.errors import FleetError, InputError, RunError, first_line
from tidemill.core.experience import Experience
from tidemill.core.process import clock
from tidemill.rollout.config import SchedulerConfig, checked
from tidemill.rollout.messages import BatchId
from tidemill.rollout.payload import CodePacker, Payload, pack
from tidemill.rollout.results import Status
from tidemill.rollout.scheduler.queue import Queue
from tidemill.rollout.scheduler.runner_pool import RunnerPool
from tidemill.workflows.workflow import WORKFLOWS, Task, Workflow


class Scheduler:
    """Runs tasks on `config.runner_per_model` runners for each of `models`, which are `InferenceModel` actors.

    Each of `auxiliary_models` is an actor, or a list of replicas to share out.
    """

    def __init__(
        self, config: SchedulerConfig, models: Sequence[Any], auxiliary_models: Sequence[Any] | None = None
    ) -> None:
        auxiliary = [list(each) if isinstance(each, list | tuple) else [each] for each in auxiliary_models or []]
        if not models or not all(auxiliary):
            raise InputError("A scheduler needs at least one model, and at least one replica of each auxiliary model.")
        self._config = checked(config)
        self._queue = Queue(self._config)
        self._pool = RunnerPool(self._config, self._queue, [list(models), *auxiliary], self._wake)
        self._initial_runners = len(models) * self._config.runner_per_model
        self._pack_code = CodePacker()
        self._waiters: dict[asyncio.Future[None], Callable[[], bool]] = {}
        self._is_started = False

    @property
    def pending_tasks(self) -> Sized:
        """The subtasks that wait for a runner."""
        return self._queue.waiting

    @property
    def running_tasks(self) -> Sized:
        return self._queue.running

    @property
    def total_completed_tasks(self) -> int:
        """Training tasks that have succeeded."""
        return self._queue.training_tasks

    @property
    def total_running_time(self) -> float:
        """The seconds that those tasks took on their runners."""
        return self._queue.training_seconds

    @property
    def attempt_timeout(self) -> float:
        """The seconds that an attempt would get if it started now."""
        return self._queue.limit.seconds

    @property
    def replaced_runners(self) -> int:
        return self._pool.replacements

    async def start(self) -> None:
        """Returns when every runner is ready and its model has answered, or says which resource is lacking."""
        if self._is_started:
            return
        self._is_started = True
        try:
            await self._pool.start(self._initial_runners)
        except BaseException:
            self._is_started = False
            self._wake()
            raise

    async def stop(self) -> None:
        """Cancel unfinished tasks, and end the runners with their child processes. Results stay."""
        self._is_started = False
        self._queue.cancel(None, clock.now())
        self._wake()
        await self._pool.stop()

    def schedule(self, tasks: Iterable[Task], batch_id: BatchId) -> list[int]:
        """Queue the tasks as they are now, all of them or none. Returns at once, with their numbers."""
        return self._schedule(tasks, batch_id, leading_number(batch_id))

    async def get_results(
        self,
        batch_id: BatchId,
        min_num: int | None = None,
        timeout: float | None = None,
        clear_timeout_tasks: bool = True,
    ) -> tuple[list[Status], list[Experience]]:
        """Wait for `min_num` of the batch's tasks, by default all, and then `over_rollout.wait_after_min` for the rest.

        `timeout` bounds the whole call. Each result is handed out once, in the order scheduled. Unfinished tasks have
        no status. They are cancelled, or with `clear_timeout_tasks=False` go on for a later call.
        """

        def has_all() -> bool:
            return not self._queue.counts(batch_id)[1]

        def has_enough() -> bool:
            return has_all() or (min_num is not None and self._queue.counts(batch_id)[0] >= min_num)

        with contextlib.suppress(TimeoutError):
            async with clock.timeout(timeout):
                await self._until(has_enough)
                if grace := self._config.over_rollout.wait_after_min:
                    async with clock.timeout(grace):
                        await self._until(has_all)
        if clear_timeout_tasks and not has_all():
            self._cancel([batch_id])
        return self._queue.take(batch_id)

    async def wait_all(self, timeout: float | None = None) -> None:
        """Wait until nothing waits or runs. If no task finishes for `timeout` seconds, cancel all and raise."""
        queue, finished = self._queue, 0

        def has_progressed() -> bool:
            return queue.finished_tasks > finished or not (queue.waiting or queue.running)

        while queue.waiting or queue.running:
            finished = queue.finished_tasks
            try:
                async with clock.timeout(timeout):
                    await self._until(has_progressed)
            except TimeoutError:
                if has_progressed():
                    continue
                oldest = "".join(
                    "\n  task {task} of batch {batch}: {seconds:.1f} s on runner {runner} (pid {pid})".format(**each)
                    for each in self.waiting_for()
                )
                self._cancel(None)
                raise TimeoutError(f"No task has finished for {timeout:g} s, so all are cancelled.{oldest}") from None

    def has_step(self, batch_id: BatchId) -> bool:
        """Whether the batch has work or results left."""
        return any(self._queue.counts(batch_id))

    def abort_batch(self, batch_id: BatchId) -> None:
        """Cancel the batch, with its requests in the engines, and discard its results."""
        self._cancel([batch_id])
        self._queue.take(batch_id)

    def waiting_for(self, limit: int = 5) -> list[dict[str, Any]]:
        """The oldest running attempts, and where they are."""
        now = clock.now()
        return [
            {"batch": each.subtask.task.batch, "task": each.subtask.task.number, "runs": list(each.subtask.rollouts)}
            | {"seconds": now - each.started, "limit": each.limit, "runner": each.runner}
            | self._pool.ready[each.runner].location
            for each in islice(self._queue.running.values(), limit)
        ]

    def get_all_state(self) -> dict[int, dict[str, Any]]:
        """Each runner's state, by its number: its newest subtask, and whatever workflows have set there."""
        return {number: dict(state) for number, state in sorted(self._pool.states.items())}

    def get_key_state(self, key: str) -> dict[int, Any]:
        """One key's value on each runner that has it."""
        return {number: state[key] for number, state in self.get_all_state().items() if key in state}

    def get_runner_state(self, runner_id: int) -> dict[str, Any]:
        return dict(self._pool.states.get(runner_id, {}))

    def _schedule(self, tasks: Iterable[Task], batch_id: BatchId, step: int | None) -> list[int]:
        workflows: dict[object, tuple[type[Workflow], Payload]] = {}
        prepared = []
        for task in tasks:
            if type(task.repeat_times) is not int or task.repeat_times < 1:
                raise InputError(f"A task's repeat_times must be a whole number from 1, not {task.repeat_times!r}.")
            if task.workflow not in workflows:
                kind = WORKFLOWS.get(task.workflow)
                # A runner can import a file's class by its reference, but knows nothing of this process's registry.
                code = task.workflow if isinstance(task.workflow, str) and ":" in task.workflow else kind
                workflows[task.workflow] = kind, _pickled(self._pack_code, code, f"The workflow {kind.__name__}")
            kind, workflow = workflows[task.workflow]
            bare = copy.copy(task)
            bare.workflow = task.workflow if isinstance(task.workflow, str) else None
            prepared.append(((workflow, _pickled(pack, bare, "A task")), bare, kind))

        self._pool.workflows |= {f"{kind.__module__}:{kind.__qualname__}": code for kind, code in workflows.values()}
        numbers = [
            self._queue.add(
                batch_id, payload, task.repeat_times, step=step, is_async=kind.is_async, is_eval=task.is_eval
            )
            for payload, task, kind in prepared
        ]
        self._pool.dispatch()
        return numbers

    def _cancel(self, batches: Sequence[BatchId] | None) -> None:
        self._pool.dispatch(self._queue.cancel(batches, clock.now()))

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if isinstance(fault := self._pool.fault, FleetError):
                raise fault
            if fault:
                raise RunError(f"The scheduler can't go on: {fault}") from fault
            if not self._is_started:
                raise RunError("The scheduler is not running. Await its start() first.")
            self._waiters[waiter := asyncio.get_running_loop().create_future()] = condition
            try:
                await waiter
            finally:
                del self._waiters[waiter]

    def _wake(self) -> None:
        for waiter, condition in self._waiters.items():
            if not waiter.done() and (condition() or self._pool.fault or not self._is_started):
                waiter.set_result(None)


def leading_number(batch_id: BatchId) -> int | None:
    """The number that a batch id is or starts with, by which batches are ordered: 3 for "3/eval"."""
    if isinstance(batch_id, int):
        return batch_id
    match = re.match(r"-?\d+", str(batch_id))
    return int(match[0]) if match else None


def _pickled(packer: Callable[[Any], Payload], value: Any, what: str) -> Payload:
    try:
        return packer(value)
    except Exception as error:  # pickling runs the objects' own code
        raise InputError(f"{what} can't be pickled, and so can't go to a runner: {first_line(error)}") from error
