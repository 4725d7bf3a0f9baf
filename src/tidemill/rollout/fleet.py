"""The runners: starting, feeding, watching and replacing them. It acts on events, and never polls.

Each runner number has a keeper, which sees to it that a process serves under that number. Whatever ends the process,
the queue hears of it before the next one starts, and no caller waits for that one.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any

from tidemill.core.errors import RunError, first_line
from tidemill.rollout import resources
from tidemill.rollout.config import SchedulerConfig
from tidemill.rollout.execution import IMPORT_S
from tidemill.rollout.link import Link
from tidemill.rollout.messages import Verdict
from tidemill.rollout.parcel import Parcel
from tidemill.rollout.queue import Queue
from tidemill.rollout.work import Attempt
from tidemill.serving.requests import DEATHS, own_errors

_STARTS_IN_A_ROW = 5
_AGAIN_S = 0.1


class Fleet:
    def __init__(
        self,
        config: SchedulerConfig,
        queue: Queue,
        models: list[list[Any]],
        store: str | None,
        on_change: Callable[[], None],
    ) -> None:
        """`models` has the replicas of the model, and then those of each auxiliary model."""
        self._config = config
        self._queue = queue
        self._models = models
        self._store = store
        self._on_change = on_change
        self._processes: set[Link] = set()
        self._keepers: set[asyncio.Task[Any]] = set()
        self.links: dict[int, Link] = {}
        """The runners that are ready."""
        self.states: dict[int, dict[str, Any]] = {}
        self.workflows: dict[str, Parcel] = {}
        """By name: those that a new runner imports before it is ready."""
        self.replacements = 0
        self.fault: BaseException | None = None
        """Why a runner can't be kept."""

    async def start(self) -> None:
        numbers = range(len(self._models[0]) * self._config.runner_per_model)
        self.fault = None
        try:
            # Spawned, so that a `stop` meanwhile cancels them.
            await self._spawn(resources.require(self._config.runner_resources, len(numbers)))
            links = await asyncio.gather(*(self._spawn(self._launch(number, ask_model=True)) for number in numbers))
        except BaseException:
            await self.stop()
            raise
        for number, link in enumerate(links):
            self._admit(number, link)
            self._spawn(self._keep(number, link))
        self.dispatch()

    async def stop(self) -> None:
        links = list(self.links.values())
        for number in list(self.links):
            self._queue.runner_left(number)
            self._dismiss(number)
        try:
            for task in self._keepers:
                task.cancel()
            await asyncio.gather(*self._keepers, return_exceptions=True)
            await asyncio.gather(*(link.abandon() for link in links))
        finally:
            for link in (killed := list(self._processes)):
                self._kill(link)
        await asyncio.gather(*(link.until_gone() for link in killed))

    def dispatch(self, cancelled: Iterable[Attempt] = ()) -> None:
        """Send each runner what it must start and stop, in one call. Follows every change to the queue."""
        news: dict[int, tuple[list[Attempt], list[Attempt]]] = defaultdict(lambda: ([], []))
        for attempt in self._queue.assign(time.monotonic()):
            news[attempt.runner][0].append(attempt)
        for attempt in cancelled:
            news[attempt.runner][1].append(attempt)
        for number, (started, stopped) in news.items():
            self.links[number].send(started, stopped)
            if started:
                piece = started[-1].piece
                name = f"{piece.task.batch}/{piece.task.number}/{piece.runs[0]}"
                self.states[number].update(workflow_id=name, begin_time=time.time(), terminate_time=None)
        self._on_change()

    async def _launch(self, number: int, *, ask_model: bool = False) -> Link:
        models = [_preference(replicas, number) for replicas in self._models]
        for _ in range(_STARTS_IN_A_ROW):
            self._processes.add(link := Link(self._config, self._store))
            try:
                link.place = await link.actor.prepare.remote(models)
                if self.workflows:
                    async with asyncio.timeout(IMPORT_S):
                        await link.actor.import_workflows.remote(list(self.workflows.values()))
                now = time.time()
                state = self.states.setdefault(number, {"workflow_id": None, "begin_time": now, "terminate_time": now})
                if ask_model:
                    with own_errors():
                        state["model_version"] = await link.actor.model_version.remote()
                return link
            except (*DEATHS, TimeoutError) as error:
                self.workflows.clear()  # if an import was the cause, only its own tasks must suffer
                self._kill(link)
                cause = error
        raise RunError(f"Runner {number} has died {_STARTS_IN_A_ROW} times in a row while starting. Ray says: {cause}")

    async def _keep(self, number: int, link: Link) -> None:
        while True:
            await self._serve(number, link)
            self._dismiss(number)
            self.replacements += 1
            self.dispatch()
            self._admit(number, link := await self._launch(number))
            self.dispatch()

    async def _serve(self, number: int, link: Link) -> None:
        """Until the process is spent, stuck or dead. It is then out of the queue, and on its way out of the machine."""
        duties = [asyncio.create_task(duty(number, link)) for duty in (self._collect, self._watch)]
        try:
            done, _ = await asyncio.wait(duties, return_when=asyncio.FIRST_COMPLETED)
            verdict = done.pop().result()
        except DEATHS as error:
            self._queue.runner_died(number, f"The runner died, perhaps for lack of memory: {first_line(error)}")
        else:
            if verdict is None:
                self._queue.runner_left(number)
                self._spawn(self._retire(link))
                return
            self._queue.runner_stuck(number, *verdict, time.monotonic())
        finally:
            for duty in duties:
                duty.cancel()
                duty.add_done_callback(lambda duty: duty.cancelled() or duty.exception())  # both may see a death
        self._kill(link)

    async def _collect(self, number: int, link: Link) -> Verdict | None:
        """Returns once the runner is spent."""
        queue = self._queue
        while not queue.is_spent(number):
            outcomes, state, is_last = await link.actor.collect.remote()
            for attempt_id, parcel in outcomes:
                attempt = queue.running.get(attempt_id)
                queue.finish(number, attempt_id, link.open(parcel, attempt) if attempt else None)
            self.states[number].update(state)
            if outcomes and queue.is_idle(number):
                self.states[number]["terminate_time"] = time.time()
            self.dispatch()
            if is_last:  # it has been found stuck, and the verdict is on its way
                await asyncio.Event().wait()
        return None

    async def _watch(self, number: int, link: Link) -> Verdict | None:
        """Returns once the runner is stuck."""
        while True:
            await link.alarm.wait()
            link.alarm.clear()
            for attempt in sorted(self._queue.attempts_on(number), key=lambda attempt: attempt.due):
                if attempt.due > time.monotonic():
                    link.set_alarm(attempt.due)
                    break
                if verdict := await link.examine(attempt):
                    return verdict
                link.set_alarm(time.monotonic() + _AGAIN_S)  # it may have time left, or not have arrived

    async def _retire(self, link: Link) -> None:
        await link.retire()
        self._kill(link)

    def _admit(self, number: int, link: Link) -> None:
        self.links[number] = link
        self._queue.runner_ready(number)

    def _dismiss(self, number: int) -> None:
        del self.links[number]
        if self.states[number]["terminate_time"] is None:
            self.states[number]["terminate_time"] = time.time()

    def _kill(self, link: Link) -> None:
        self._processes.discard(link)
        link.kill()

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        def ended(task: asyncio.Task[Any]) -> None:
            self._keepers.discard(task)
            if not task.cancelled() and task.exception():
                self.fault = task.exception()
                self._on_change()

        self._keepers.add(task := asyncio.create_task(work))
        task.add_done_callback(ended)
        return task


def _preference(replicas: Sequence[Any], runner: int) -> list[Any]:
    """The runner's own replica, and then the others, in an order that spreads the runners of one that dies."""
    turn, own = divmod(runner, len(replicas))
    others = [*replicas[own + 1 :], *replicas[:own]]
    shift = turn % len(others) if others else 0
    return [replicas[own], *others[shift:], *others[:shift]]
