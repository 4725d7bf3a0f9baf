"""The scheduler: the queue, joined to Ray actors. It acts on events, and never polls.

All its methods belong to the event loop on which `start` was awaited.
"""

import asyncio
import contextlib
import sys
from collections.abc import Callable, Coroutine, Iterable, Sequence, Sized
from dataclasses import replace
from typing import Any

import cloudpickle
import ray
from ray.exceptions import RayActorError, RayError

from tidemill.core.errors import InputError, RunError, first_line
from tidemill.core.experience import Experience
from tidemill.rollout.config import SchedulerConfig
from tidemill.rollout.queue import Attempt, BatchId, Queue
from tidemill.rollout.results import Outcome, Status
from tidemill.rollout.runner import Order, Runner, timed_out
from tidemill.workflows.workflow import WORKFLOWS, Task

# How long past an async attempt's limit its runner may stay silent, before its event loop is taken to be blocked.
_GRACE_S = 5.0


class Scheduler:
    """Runs tasks on `config.runner_per_model` runners for each of `models`, which are `InferenceModel` actors.

    Each of `auxiliary_models` is an actor, or a list of replicas to share out. With the address of a `store`, runners
    write experiences there, and only statuses come back.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        models: Sequence[Any],
        auxiliary_models: Sequence[Any] | None = None,
        *,
        store: str | None = None,
    ) -> None:
        if not models or config.runner_per_model < 1:
            raise InputError("A scheduler needs at least one model, and at least one runner for each.")
        self._config = config
        self._models = list(models)
        self._auxiliary = [each if isinstance(each, list | tuple) else [each] for each in auxiliary_models or []]
        self._store = store
        self._queue = Queue(config)
        self._runners: dict[int, Any] = {}
        self._calls: dict[int, Any] = {}  # Ray's reference to each running attempt
        self._background: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()
        self._broken: BaseException | None = None

    @property
    def pending_tasks(self) -> Sized:
        return self._queue.waiting

    @property
    def running_tasks(self) -> Sized:
        return self._queue.running

    async def start(self) -> None:
        """Returns when every runner is ready and its model has answered."""
        runners = range(len(self._models) * self._config.runner_per_model)
        for name, amount in self._config.runner_resources.items():
            if amount * len(runners) > (total := ray.cluster_resources().get(name, 0)):
                raise InputError(
                    f"scheduler.runner_resources: {len(runners)} runners need {amount * len(runners):g} of {name}, "
                    f"and the cluster has {total:g}."
                )
        self._broken = None
        try:
            await asyncio.gather(*map(self._launch, runners), *(m.get_model_version.remote() for m in self._models))
        except BaseException:
            await self.stop()
            raise

    async def stop(self) -> None:
        """Cancel unfinished tasks and end the runners. Results stay."""
        self._queue.cancel()
        for runner, actor in self._runners.items():
            ray.kill(actor)
            self._queue.runner_lost(runner, "The scheduler has stopped.")
        self._runners.clear()
        for task in self._background:
            task.cancel()
        await asyncio.gather(*self._background, return_exceptions=True)
        self._dispatch()

    def schedule(self, tasks: Iterable[Task], batch_id: BatchId) -> None:
        """Queue the tasks as they are now, all of them or none, and return at once."""
        prepared = []
        for task in tasks:
            kind = WORKFLOWS.get(task.workflow)
            if task.repeat_times < 1:
                raise InputError(f"A task's repeat_times must be at least 1, not {task.repeat_times}.")
            # A runner can import a file's class by its reference, but knows nothing of this process's registry.
            by_reference = isinstance(task.workflow, str) and ":" in task.workflow
            prepared.append((cloudpickle.dumps(task if by_reference else replace(task, workflow=kind)), task, kind))
        for pickled, task, kind in prepared:
            self._queue.add(batch_id, pickled, task.repeat_times, kind.is_async)
        self._dispatch()

    async def get_results(
        self,
        batch_id: BatchId,
        min_num: int | None = None,
        timeout: float | None = None,
        clear_timeout_tasks: bool = True,
    ) -> tuple[list[Status], list[Experience]]:
        """Wait for `min_num` of the batch's tasks, by default all, for at most `timeout` seconds.

        Each result is handed out once, in the order scheduled. Unfinished tasks have no status. They are cancelled,
        or with `clear_timeout_tasks=False` go on for a later call.
        """

        def enough() -> bool:
            finished, unfinished = self._queue.counts(batch_id)
            return not unfinished or (min_num is not None and finished >= min_num)

        await self._until(enough, timeout)
        if clear_timeout_tasks:
            self._cancel([batch_id])
        return self._queue.take(batch_id)

    async def wait_all(self, timeout: float | None = None) -> None:
        """Wait until nothing waits or runs. If no task finishes for `timeout` seconds, cancel all and raise."""
        while self._queue.waiting or self._queue.running:
            if not await self._next_finish(timeout):
                self._cancel(None)
                raise TimeoutError(f"No task has finished for {timeout:g} s. The rest have been cancelled.")

    def has_step(self, batch_id: BatchId) -> bool:
        """Whether the batch has work or results left."""
        return any(self._queue.counts(batch_id))

    def abort_batch(self, batch_id: BatchId) -> None:
        """Cancel the batch, with its requests in the engines, and discard its results."""
        self._cancel([batch_id])
        self._queue.take(batch_id)

    async def _launch(self, runner: int) -> None:
        resources = dict(self._config.runner_resources)
        options = {"num_cpus": resources.pop("CPU", 0), "num_gpus": resources.pop("GPU", 0), "resources": resources}
        # Ray's own bound on concurrent calls must never be the one that binds.
        options["max_concurrency"] = 2 * self._config.max_concurrent_tasks + 1
        actor: Any = ray.remote(Runner).options(**options).remote(sys.path, self._store)
        self._runners[runner] = actor
        await actor.attach.remote([each[runner % len(each)] for each in [self._models, *self._auxiliary]])
        self._queue.runner_ready(runner)
        self._dispatch()

    def _dispatch(self) -> None:
        """Start whatever can start, and wake whoever waits. Follows every change to the queue."""
        for attempt in self._queue.assign():
            task, actor = attempt.piece.task, self._runners[attempt.runner]
            order = Order(task.payload, task.batch, task.number, attempt.piece.runs, self._config.max_timeout)
            self._calls[attempt.id] = call = actor.run.remote(order)
            self._spawn(self._follow(attempt, actor, call))
        self._changed.set()
        self._changed = asyncio.Event()

    async def _follow(self, attempt: Attempt, actor: Any, call: Any) -> None:
        limit, lost = self._config.max_timeout, None
        try:
            async with asyncio.timeout(limit + (_GRACE_S if attempt.piece.task.is_async else 0)):
                self._queue.finish(attempt.id, await call)
        except RayActorError as error:
            lost = f"The runner died, perhaps for lack of memory: {first_line(error)}"
        except RayError as error:  # cancelled, or an outcome that can't be sent
            self._queue.finish(attempt.id, Outcome(list(attempt.piece.runs), str(error)))
        except TimeoutError:
            lost = timed_out(limit)
        finally:
            del self._calls[attempt.id]
        if lost and self._runners.get(attempt.runner) is actor:
            self._replace(attempt.runner, lost)
        self._dispatch()

    def _cancel(self, batches: Sequence[BatchId] | None) -> None:
        for attempt in self._queue.cancel(batches):
            if attempt.piece.task.is_async:
                ray.cancel(self._calls[attempt.id])
            else:
                self._replace(attempt.runner, "Cancelled.")
        self._dispatch()

    def _replace(self, runner: int, reason: str) -> None:
        ray.kill(self._runners.pop(runner))
        self._queue.runner_lost(runner, reason)
        self._spawn(self._launch(runner))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        def finished(task: asyncio.Task[None]) -> None:
            self._background.discard(task)
            if not task.cancelled() and task.exception():
                self._broken = task.exception()
                self._changed.set()

        self._background.add(task := asyncio.create_task(work))
        task.add_done_callback(finished)

    async def _next_finish(self, timeout: float | None) -> bool:
        queue, before = self._queue, self._queue.finished_tasks
        return await self._until(lambda: queue.finished_tasks > before or not (queue.waiting or queue.running), timeout)

    async def _until(self, condition: Callable[[], bool], timeout: float | None) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    if self._broken:
                        raise RunError(f"The scheduler can't go on: {self._broken}") from self._broken
                    await self._changed.wait()
        return condition()
