"""The scheduler as a training run uses it: it may gain and lose runners and engines while it works."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import ray

from tidemill.cluster.autoscale.lease import NodeLease
from tidemill.core.process import clock
from tidemill.core.user_files import UserFolder
from tidemill.rollout.config import SchedulerConfig
from tidemill.rollout.messages import BatchId, Routes
from tidemill.rollout.results import Status
from tidemill.rollout.scheduler.scheduler import Scheduler, leading_number
from tidemill.rollout.scheduler.store_reach import StoreProbe
from tidemill.rollout.scheduler.work import RUNNERS_OWN_STATE
from tidemill.workflows.finished import FinishedEpisode
from tidemill.workflows.workflow import Task


class ElasticScheduler(Scheduler):
    """Its runners use the engines and the store that it has last been told of, and wait while there is no engine.

    It starts with so many `runners`, and `occupy` adds more.
    """

    def __init__(
        self, config: SchedulerConfig, auxiliary: Sequence[Any] = (), runners: int = 0, files: Sequence[UserFolder] = ()
    ) -> None:
        super().__init__(config, [None], auxiliary)  # the policy's replicas come from `use_engines`
        self._initial_runners = runners
        self._pool.files = ray.put(files) if files else ()
        self._pool.routes = self._routes = Routes({}, None)
        self.on_schedule: Callable[[], None] = lambda: None

    @property
    def finished_tasks(self) -> int:
        return self._queue.finished_tasks

    def use_engines(self, engines: Mapping[str, Any]) -> None:
        """`engines` are `InferenceModel` actors, by names that are never used again."""
        self._routes = Routes(dict(engines), self._routes.store)
        self._pool.route(self._routes)

    def use_store(self, address: str) -> None:
        self._routes = Routes(self._routes.engines, address)
        self._pool.route(self._routes)

    def probe_store_with(self, probe: StoreProbe) -> None:
        """It is asked whenever a runner can't reach the store."""
        self._pool.store_reach.probe = probe

    def send_episodes_to(self, listener: Callable[[int, FinishedEpisode], None]) -> None:
        """It gets those that finish before their group, each with its task's number."""
        self._pool.on_episode = listener

    def schedule(self, tasks: Iterable[Task], batch_id: BatchId, *, step: int | None = None) -> list[int]:
        """`step` is the tasks' priority, lowest first, and the `global_step` of their rows in the store."""
        numbers = self._schedule(tasks, batch_id, leading_number(batch_id) if step is None else step)
        self.on_schedule()
        return numbers

    async def until_finished(self, batch_id: BatchId, deadline: float | None) -> None:
        """Wait until the batch has a status to take, or until that time of `clock.now`."""
        with contextlib.suppress(TimeoutError):
            async with clock.timeout(None if deadline is None else deadline - clock.now()):
                await self._until(lambda: self._queue.counts(batch_id)[0] > 0)

    def take(self, batch_id: BatchId) -> list[Status]:
        """The statuses so far. Each is handed out once."""
        return self._queue.take(batch_id)[0]

    async def occupy(self, lease: NodeLease, runners: int) -> None:
        """Keep so many runners on the leased node until it drains. Returns once they have left."""
        await self._pool.occupy(lease, runners)

    def slots(self) -> int:
        """The slots that the waiting and running work would take. A runner has `max_concurrent_tasks` of them."""
        return self._queue.slots()

    def running_at(self, lease: NodeLease) -> int:
        return self._pool.running_at(lease)

    def runners(self) -> list[dict[str, Any]]:
        """Describes each runner that is ready."""
        return [
            {"id": number, "pid": handle.location["pid"], "node_id": handle.location["node"]}
            | {"running_tasks": len(self._queue.attempts_on(number)), "state": self.get_runner_state(number)}
            for number, handle in sorted(self._pool.ready.items())
        ]

    def workflow_state(self, runner: int) -> dict[str, Any]:
        """The part of the runner's state that workflows have set."""
        return {key: value for key, value in self.get_runner_state(runner).items() if key not in RUNNERS_OWN_STATE}

    def fail(self, error: BaseException) -> None:
        """Declare that no more runners will come. Whoever waits for results gets the error."""
        self._pool.fault = error
        self._wake()
