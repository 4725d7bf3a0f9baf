"""The scheduler as a run uses it: it may gain and lose runners and engines while it works."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import ray

from tidemill.cluster.autoscale.lease import NodeLease
from tidemill.core.user_files import UserFolder
from tidemill.rollout.config import SchedulerConfig
from tidemill.rollout.messages import Routes
from tidemill.rollout.scheduler.scheduler import Scheduler, leading_number
from tidemill.rollout.scheduler.work import RUNNERS_OWN_STATE, BatchId
from tidemill.workflows.workflow import Task


class ElasticScheduler(Scheduler):
    """Its runners use the engines and the store that it has last been told of, and wait while there is no engine.

    It starts with `runners`, and has those that `occupy` brings.
    """

    def __init__(
        self, config: SchedulerConfig, auxiliary: Sequence[Any] = (), runners: int = 0, files: Sequence[UserFolder] = ()
    ) -> None:
        super().__init__(config, [None], auxiliary)
        self._fleet.files = ray.put(files) if files else ()
        self._fleet.routes = self._routes = Routes(0, {}, None)
        self._runners = runners
        self.on_schedule: Callable[[], None] = lambda: None

    @property
    def finished_tasks(self) -> int:
        return self._queue.finished_tasks

    def use_engines(self, engines: Mapping[str, Any]) -> None:
        """`InferenceModel` actors, by names that are never used again."""
        self._route(engines=dict(engines))

    def use_store(self, address: str) -> None:
        self._route(store=address)

    def schedule(self, tasks: Iterable[Task], batch_id: BatchId, *, step: int | None = None) -> list[int]:
        """`step` is the tasks' priority, lowest first, and the `global_step` of their rows in the store."""
        numbers = self._schedule(tasks, batch_id, leading_number(batch_id) if step is None else step)
        self.on_schedule()
        return numbers

    async def occupy(self, site: NodeLease, runners: int) -> None:
        """Keep so many runners at the site. Returns once they have left."""
        await self._fleet.occupy(site, runners)

    def slots(self) -> int:
        """That the work in hand would take. A runner has `max_concurrent_tasks`."""
        return self._queue.slots()

    def running_at(self, site: NodeLease) -> int:
        return self._fleet.running_at(site)

    def runners(self) -> list[dict[str, Any]]:
        """Those that are ready."""
        return [
            {"id": number, "pid": link.place["pid"], "node_id": link.place["node"]}
            | {"running_tasks": len(self._queue.attempts_on(number)), "state": dict(self._fleet.states[number])}
            for number, link in sorted(self._fleet.links.items())
        ]

    def workflow_state(self, runner: int) -> dict[str, Any]:
        """What workflows have said there."""
        return {key: value for key, value in self.get_runner_state(runner).items() if key not in RUNNERS_OWN_STATE}

    def fail(self, error: BaseException) -> None:
        """No more runners will come. Whoever waits for results gets the error."""
        self._fleet.fault = error
        self._wake()

    def _first_runners_per_model(self) -> int:
        return self._runners

    def _route(self, **changes: Any) -> None:
        self._routes = self._routes._replace(number=self._routes.number + 1, **changes)
        self._fleet.route(self._routes)
