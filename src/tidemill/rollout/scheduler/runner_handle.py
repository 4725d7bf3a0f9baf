"""The scheduler's handle on one runner process."""

import asyncio
import contextlib
from collections.abc import Sequence
from functools import cache
from itertools import count
from typing import Any

import psutil
import ray
from ray.exceptions import ActorUnavailableError

from tidemill.cluster.runtime import watchdog
from tidemill.core.errors import RunError
from tidemill.core.process import clock
from tidemill.core.user_code import describe
from tidemill.rollout.config import SchedulerConfig
from tidemill.rollout.messages import Assignment, Diagnosis, Routes
from tidemill.rollout.payload import Payload, unpack
from tidemill.rollout.results import Outcome
from tidemill.rollout.runner.actor import THREADS, Runner
from tidemill.rollout.scheduler.resources import actor_options
from tidemill.rollout.scheduler.work import Attempt
from tidemill.serving.actor_errors import DEATHS

# A runner that is silent for so long, and not stopped, is in compiled code that holds the GIL.
_ANSWER_S = 2.0
# The watchdog takes longer to see that one on another node is stopped.
_REMOTE_ANSWER_S = 5.0
# How long a runner that is replaced for its age gets for the work that workflows have left in the background.
_RETIREMENT_S = 30.0
RETRY_S = 0.1
"""How long to wait before asking a runner again."""


class RunnerHandle:
    def __init__(self, config: SchedulerConfig, placement: Any) -> None:
        _require_ray()
        options = actor_options(config.runner_resources)
        runner = _remote(Runner).options(**options, max_concurrency=THREADS, scheduling_strategy=placement)
        self._actor: Any = runner.remote(config.runner_state_report_interval)
        self.watched = watchdog.watch(self._actor)
        self.location: dict[str, Any] = {}
        """Its `pid` and its `node`, once it is prepared."""
        self.alarm = asyncio.Event()
        """Set when an attempt may be overdue."""
        self._timer: clock.Timer | None = None
        self._submissions = count()
        self._will_retire = config.max_tasks_per_runner is not None
        self._copies: list[Any] = []

    @property
    def actor(self) -> Any:
        _require_ray()
        return self._actor

    def send(self, started: Sequence[Attempt], cancelled: Sequence[Attempt]) -> None:
        assignments, stopped = [*map(_assignment, started)], [each.id for each in cancelled]
        self.actor.submit.remote(next(self._submissions), assignments, stopped, None)
        self.set_alarm(min(each.due for each in [*started, *cancelled]))

    def route(self, routes: Routes) -> None:
        """The routes hold for every assignment that is sent afterwards."""
        self.actor.submit.remote(next(self._submissions), [], [], routes)

    def set_alarm(self, when: float) -> None:
        """Have `alarm` set at that time, unless it will be set sooner."""

        def ring() -> None:
            self._timer = None
            self.alarm.set()

        if self._timer is None or when < self._timer.when:
            if self._timer:
                self._timer.cancel()
            self._timer = clock.Timer(when - clock.now(), ring)

    def unpack_outcome(self, payload: Payload, attempt: Attempt) -> Outcome:
        data, references = payload
        if references and self._will_retire:
            # A Ray object dies with the process that made it, so the caller gets copies that are this process's.
            references = tuple(map(_remote(_copy).remote, references))
            self._copies += references
        try:
            return unpack((data, references))
        except Exception as error:
            return attempt.failure(f"The workflow's experiences can't be unpickled: {describe(error)}")

    async def diagnose(self, attempt: Attempt) -> Diagnosis | None:
        try:
            async with clock.timeout(_REMOTE_ANSWER_S if self.is_remote else _ANSWER_S):
                is_async, is_cancelled = attempt.subtask.task.is_async, attempt.cancelled is not None
                return await self.actor.diagnose.remote(attempt.id, is_async, is_cancelled)
        except TimeoutError:
            return None if self.watched.is_stopped or watchdog.is_ray_stopped() else Diagnosis(None, "")

    async def retire(self) -> None:
        """Let the process finish its background work and exit."""
        with contextlib.suppress(*DEATHS, RunError, TimeoutError):
            async with clock.timeout(_RETIREMENT_S):
                await asyncio.gather(*self._copies, return_exceptions=True)
                # An exiting actor stops answering at once, and then waits for the Ray tasks that it has started.
                # Killing it would end those, and only a call tells when it has gone.
                while True:
                    with contextlib.suppress(ActorUnavailableError):
                        await self.actor.retire.remote(_RETIREMENT_S)
                    await asyncio.sleep(RETRY_S)

    async def abandon(self) -> None:
        with contextlib.suppress(*DEATHS, RunError, TimeoutError):
            async with clock.timeout(_ANSWER_S):
                await self.actor.abandon.remote()

    @property
    def is_remote(self) -> bool:
        """Whether it is on another node than this process."""
        return self.location.get("node") != ray.get_runtime_context().get_node_id()

    async def until_gone(self) -> None:
        """Wait for a killed process to exit. One on another node can't be watched, and is left to Ray."""
        if ray.is_initialized() and not self.is_remote:
            with contextlib.suppress(psutil.Error):
                await asyncio.to_thread(psutil.Process(self.location["pid"]).wait, _ANSWER_S)

    def kill(self) -> None:
        if self._timer:
            self._timer.cancel()
        if ray.is_initialized():
            ray.kill(self._actor)


def _assignment(attempt: Attempt) -> Assignment:
    task, rollouts = attempt.subtask.task, attempt.subtask.rollouts
    workflow, payload = task.payload
    return Assignment(attempt.id, workflow, payload, task.batch, task.step or 0, task.number, rollouts, attempt.limit)


def _require_ray() -> None:
    if not ray.is_initialized():  # any call would now start a new one
        raise RunError("Ray has been shut down.")


def _copy(value: Any) -> Any:
    return value


@cache
def _remote(code: Any) -> Any:
    return ray.remote(num_cpus=0)(code)
