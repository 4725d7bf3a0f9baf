"""The runners: starting, feeding, watching and replacing them. It acts on events.

Each runner number is a seat with a keeper, which sees to it that a process serves there. Whatever ends the process,
the queue hears of it before the next one starts, and no caller waits for that one. A seat at a site ends with the
site. Any other is wherever Ray puts it, and moves when its node drains.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from ray.exceptions import ActorUnschedulableError

from tidemill.cluster.autoscale.lease import DrainNotice, NodeLease, takes_work
from tidemill.core.errors import RunError, first_line
from tidemill.core.waiting import cancel, unless_set
from tidemill.rollout.config import SchedulerConfig
from tidemill.rollout.messages import Routes, Verdict
from tidemill.rollout.payload import Parcel
from tidemill.rollout.runner.execution import IMPORT_S
from tidemill.rollout.scheduler import resources
from tidemill.rollout.scheduler.queue import Queue
from tidemill.rollout.scheduler.runner_handle import Link
from tidemill.rollout.scheduler.slots import Drains, Seat, Seating
from tidemill.rollout.scheduler.work import Attempt
from tidemill.serving.requests import DEATHS, own_errors

_STARTS_IN_A_ROW = 5
_AGAIN_S = 0.1


class Fleet:
    def __init__(
        self, config: SchedulerConfig, queue: Queue, models: list[list[Any]], on_change: Callable[[], None]
    ) -> None:
        """`models` has the replicas of the model, and then those of each auxiliary model."""
        self._config = config
        self._queue = queue
        self._seating = Seating(models)
        self._drains = Drains()
        self._on_change = on_change
        self._processes: set[Link] = set()
        self._keepers: set[asyncio.Task[Any]] = set()
        self.links: dict[int, Link] = {}
        """The runners that are ready."""
        self.states: dict[int, dict[str, Any]] = {}
        self.workflows: dict[str, Parcel] = {}
        """By name: those that a new runner imports before it is ready."""
        self.files: Any = ()
        """The user's folders for nodes that lack them, or Ray's reference to those."""
        self.routes: Routes | None = None
        """If set, runners follow these, and not the models that they were given."""
        self.replacements = 0
        self.fault: BaseException | None = None
        """Why a runner can't be kept."""

    async def start(self, runners_per_model: int) -> None:
        seats = self._seating.anywhere(runners_per_model)
        self.fault = None
        try:
            # Spawned, so that a `stop` meanwhile cancels them.
            await self._spawn(resources.require(self._config.runner_resources, len(seats)))
            links = await asyncio.gather(
                *(self._spawn(self._launch(seat, ask_model=not self.routes)) for seat in seats)
            )
        except BaseException:
            await self.stop()
            raise
        for seat, link in zip(seats, links, strict=True):
            self._admit(seat.number, link)
            self._spawn(self._keep(seat, link))
        self._spawn(self._drains.watch())
        self.dispatch()

    async def occupy(self, site: NodeLease, runners: int) -> None:
        """Keep so many runners at the site until its notice. Returns once they have left."""
        with self._seating.at(site, runners) as seats:
            keepers = [self._spawn(self._keep_at(site, seat)) for seat in seats]
            try:
                await asyncio.wait(keepers)
            finally:
                await cancel(keepers)

    def route(self, routes: Routes) -> None:
        self.routes = routes
        for link in self.links.values():
            link.route(routes)

    def running_at(self, site: NodeLease) -> int:
        return sum(len(self._queue.attempts_on(seat.number)) for seat in self._seating.of(site))

    async def stop(self) -> None:
        links = list(self.links.values())
        for number in list(self.links):
            self._queue.runner_left(number)
            self._dismiss(number)
        try:
            await cancel(self._keepers)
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

    async def _launch(self, seat: Seat, *, ask_model: bool = False) -> Link:
        for _ in range(_STARTS_IN_A_ROW):
            self._processes.add(link := Link(self._config, seat.placement))
            try:
                link.place = await link.actor.prepare.remote(seat.models, self.files, self.routes is not None)
                if self.workflows:
                    async with asyncio.timeout(IMPORT_S):
                        await link.actor.import_workflows.remote(list(self.workflows.values()))
                now = time.time()
                state = {"workflow_id": None, "begin_time": now, "terminate_time": now}
                state = self.states.setdefault(seat.number, state)
                if ask_model:
                    with own_errors():
                        state["model_version"] = await link.actor.model_version.remote()
                return link
            except BaseException as error:
                self._kill(link)
                if not isinstance(error, (*DEATHS, TimeoutError, ActorUnschedulableError)):
                    raise
                self.workflows.clear()  # if an import was the cause, only its own tasks must suffer
                cause = error
        raise RunError(
            f"Runner {seat.number} has died {_STARTS_IN_A_ROW} times in a row while starting. Ray says: {cause}"
        )

    async def _keep(self, seat: Seat, link: Link) -> None:
        while True:
            with self._drains.notice_for(link) as notice:
                if await self._serve(seat.number, link, notice):
                    self._spawn(self._retire(link, notice))
            self.replacements += 1
            if link.is_remote and not self.links:  # its node may have been the only one with room
                await resources.require(self._config.runner_resources, 1)
            self._admit(seat.number, link := await self._launch(seat))
            self.dispatch()

    async def _keep_at(self, site: NodeLease, seat: Seat) -> None:
        notice, link = site.notice, None
        try:
            while not notice.given.is_set() and (link := await unless_set(self._launch(seat), notice.given)):
                if notice.given.is_set():
                    return
                self._admit(seat.number, link)
                site.report_ready()
                self.dispatch()
                is_alive = await self._serve(seat.number, link, notice)
                retiring = self._spawn(self._retire(link, notice)) if is_alive else None
                if not notice.given.is_set():
                    self.replacements += 1
                elif retiring:
                    await retiring
        except Exception as error:  # the site's failure, and not the scheduler's
            site.report_fault(str(error))
        finally:
            if seat.number in self.links:
                self._queue.runner_left(seat.number)
                self._dismiss(seat.number)
                self.dispatch()
            if link:
                self._kill(link)
            self.states.pop(seat.number, None)

    async def _serve(self, number: int, link: Link, notice: DrainNotice) -> bool:
        """Until the process is spent, stuck, dead or out of time on its node. It is then out of the queue.

        Returns whether it is still there, to be retired.
        """
        queue, is_alive = self._queue, False
        work = self._collect(number, link), self._watch(number, link), self._obey(number, notice)
        duties = [*map(asyncio.create_task, work)]
        try:
            done, _ = await asyncio.wait(duties, return_when=asyncio.FIRST_COMPLETED)
            verdict = done.pop().result()
        except DEATHS as error:
            if await self._has_lost_its_node(number, link, notice):
                queue.node_left(number)
            else:
                queue.runner_died(number, f"The runner died, perhaps for lack of memory: {first_line(error)}")
        else:
            if is_alive := verdict is None:
                queue.node_left(number)  # if it is spent, nothing is on it
            else:
                queue.runner_stuck(number, *verdict, time.monotonic())
        finally:
            for duty in duties:
                duty.cancel()
                duty.add_done_callback(lambda duty: duty.cancelled() or duty.exception())  # several may see a death
        if not is_alive:
            self._kill(link)
        self._dismiss(number)
        self.dispatch()
        return is_alive

    async def _obey(self, number: int, notice: DrainNotice) -> Verdict | None:
        """Returns once the runner must go. If its work ends sooner, it is spent."""
        await notice.given.wait()
        self._queue.close_runner(number)
        if not self._queue.is_idle(number):
            await notice.due.wait()
        return None

    async def _has_lost_its_node(self, number: int, link: Link, notice: DrainNotice) -> bool:
        self._queue.close_runner(number)
        if notice.given.is_set() or not link.is_remote or self._queue.is_idle(number):
            return notice.given.is_set()
        return not await unless_set(takes_work(link.place["node"]), notice.given)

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

    async def _retire(self, link: Link, notice: DrainNotice) -> None:
        if not notice.due.is_set():
            await unless_set(link.retire(), notice.due)
        if notice.due.is_set():
            await link.abandon()
        self._kill(link)

    def _admit(self, number: int, link: Link) -> None:
        self.links[number] = link
        if self.routes:
            link.route(self.routes)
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
