"""The runner pool: it starts runners, sends them their work, watches them and replaces them. It acts on events.

Each runner number has a supervisor task, which keeps a process running under that number. Whatever ends the process,
the queue hears of it before the next one starts, and no caller waits for that one. A runner on a leased node ends with
the lease. Any other is wherever Ray puts it, and moves when its node drains.
"""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from ray.exceptions import ActorUnschedulableError

from tidemill.cluster.autoscale.lease import DrainNotice, NodeLease, accepts_tasks
from tidemill.cluster.runtime import watchdog
from tidemill.core.errors import RunError, first_line
from tidemill.core.process import clock
from tidemill.core.process.restarts import RestartBudget
from tidemill.core.process.waiting import cancel, unless_set
from tidemill.rollout.config import SchedulerConfig
from tidemill.rollout.messages import IMPORT_S, Diagnosis, Routes
from tidemill.rollout.payload import Payload
from tidemill.rollout.scheduler import resources
from tidemill.rollout.scheduler.drains import DrainWatcher
from tidemill.rollout.scheduler.queue import Queue
from tidemill.rollout.scheduler.runner_handle import RETRY_S, RunnerHandle
from tidemill.rollout.scheduler.store_reach import StoreReach
from tidemill.rollout.scheduler.work import Attempt
from tidemill.serving.actor_errors import DEATHS, own_errors
from tidemill.workflows.finished import FinishedEpisode


@dataclass
class _SupervisedRunner:
    number: int
    lease: NodeLease | None = None
    handle: RunnerHandle | None = None
    """Its newest process."""


class RunnerPool:
    def __init__(
        self, config: SchedulerConfig, queue: Queue, models: list[list[Any]], on_change: Callable[[], None]
    ) -> None:
        """`models` has the replicas of the policy, and then those of each auxiliary model."""
        self._config = config
        self._queue = queue
        self._models = models
        self._on_change = on_change
        self._numbers = count()
        self._leased: dict[NodeLease, list[int]] = {}
        self._drains = DrainWatcher()
        self._processes: set[RunnerHandle] = set()  # also those that are starting or retiring
        self._background: set[asyncio.Task[Any]] = set()
        self.ready: dict[int, RunnerHandle] = {}
        self.states: dict[int, dict[str, Any]] = {}
        self.workflows: dict[str, Payload] = {}
        """The workflows that a new runner imports before it is ready, by name."""
        self.files: Any = ()
        """The user's folders for nodes that lack them, or Ray's reference to those."""
        self.routes: Routes | None = None
        """If set, runners use its engines in place of the policy's replicas in `models`."""
        self.store_reach = StoreReach(queue, self._spawn, self.dispatch)
        self._watching = contextlib.ExitStack()
        self._counted = clock.now(), _held_up_s()
        self.replacements = 0
        self.fault: BaseException | None = None
        """Why the pool can't go on."""
        self.on_episode: Callable[[int, FinishedEpisode], None] = lambda task, episode: None

    async def start(self, runners: int) -> None:
        self._numbers, self.fault = count(runners), None
        self._watching.enter_context(watchdog.watching())
        try:
            # Spawned, so that a `stop` meanwhile cancels them.
            await self._spawn(resources.require(self._config.runner_resources, runners))
            launches = (self._launch(number, ask_model=not self.routes) for number in range(runners))
            handles = await asyncio.gather(*map(self._spawn, launches))
        except BaseException:
            await self.stop()
            raise
        for number, handle in enumerate(handles):
            self._admit(number, handle)
            self._spawn(self._supervise(_SupervisedRunner(number, handle=handle)))
        self._spawn(self._drains.watch())
        self.dispatch()

    async def occupy(self, lease: NodeLease, runners: int) -> None:
        """Keep so many runners on the leased node until it drains. Returns once they have left."""
        self._leased[lease] = list(islice(self._numbers, runners))
        supervisors = [self._spawn(self._supervise_on(lease, number)) for number in self._leased[lease]]
        try:
            await asyncio.wait(supervisors)
        finally:
            del self._leased[lease]
            await cancel(supervisors)

    def route(self, routes: Routes) -> None:
        self._count_hold_ups()
        self.routes = routes
        for handle in self.ready.values():
            handle.route(routes)
        self.store_reach.use(routes.store)

    def running_at(self, lease: NodeLease) -> int:
        return sum(len(self._queue.attempts_on(number)) for number in self._leased.get(lease, []))

    async def stop(self) -> None:
        handles = list(self.ready.values())
        for number in list(self.ready):
            self._queue.runner_left(number)
            self._dismiss(number)
        try:
            await cancel(self._background)
            await asyncio.gather(*(handle.abandon() for handle in handles))
        finally:
            for handle in (killed := list(self._processes)):
                self._kill(handle)
            self._watching.close()
        await asyncio.gather(*(handle.until_gone() for handle in killed))

    def dispatch(self, cancelled: Iterable[Attempt] = ()) -> None:
        """Send each runner what it must start and stop, in one call. Follows every change to the queue."""
        changes: dict[int, tuple[list[Attempt], list[Attempt]]] = defaultdict(lambda: ([], []))
        self._count_hold_ups()
        for attempt in [] if self.store_reach.is_in_doubt else self._queue.assign(clock.now()):
            changes[attempt.runner][0].append(attempt)
        for attempt in cancelled:
            changes[attempt.runner][1].append(attempt)
        for number, (started, stopped) in changes.items():
            self.ready[number].send(started, stopped)
            if started:
                subtask = started[-1].subtask
                name = f"{subtask.task.batch}/{subtask.task.number}/{subtask.rollouts[0]}"
                self.states[number].update(workflow_id=name, begin_time=time.time(), terminate_time=None)
        self._on_change()

    def _count_hold_ups(self) -> None:
        """Tell the queue for how long, since the last call, its attempts may have been unable to go on."""
        before, self._counted = self._counted, (clock.now(), _held_up_s())
        elapsed_s, held_up_s = (self._counted[0] - before[0]), (self._counted[1] - before[1])
        if self.routes and not self.routes.engines:
            held_up_s += elapsed_s
        if held_up_s:
            self._queue.hold_up(held_up_s)

    async def _supervise(self, runner: _SupervisedRunner) -> None:
        """Replace each of the runner's processes when it ends. Returns only when the runner's lease has ended."""
        lease = runner.lease
        while (handle := runner.handle) and runner.number in self.ready:
            with contextlib.nullcontext(lease.notice) if lease else self._drains.notice_for(handle) as notice:
                is_alive = await self._serve(runner.number, handle, notice)
            retirement = self._spawn(self._retire(handle, notice)) if is_alive else None
            if lease and notice.given.is_set():
                if retirement:
                    await retirement
                return
            self.replacements += 1
            if not lease and handle.is_remote and not self.ready:  # its node may have been the only one that fits
                await resources.require(self._config.runner_resources, 1)
            await self._add_process(runner)

    async def _supervise_on(self, lease: NodeLease, number: int) -> None:
        """Start and supervise a runner on a leased node. However that ends, nothing of the runner is left."""
        runner = _SupervisedRunner(number, lease)
        try:
            if not lease.notice.given.is_set():
                await self._add_process(runner)
                await self._supervise(runner)
        except Exception as error:  # the node's failure, and not the scheduler's
            lease.report_fault(str(error))
        finally:
            if number in self.ready:
                self._queue.runner_left(number)
                self._dismiss(number)
                self.dispatch()
            if runner.handle:
                self._kill(runner.handle)
            self.states.pop(number, None)

    async def _add_process(self, runner: _SupervisedRunner) -> None:
        """Launch the runner's next process and give it work, unless its leased node starts to drain first."""
        lease = runner.lease
        draining = lease.notice.given if lease else asyncio.Event()
        runner.handle = await unless_set(self._launch(runner.number, lease), draining)
        if runner.handle and not draining.is_set():
            self._admit(runner.number, runner.handle)
            if lease:
                lease.report_ready()
            self.dispatch()

    async def _launch(self, number: int, lease: NodeLease | None = None, *, ask_model: bool = False) -> RunnerHandle:
        budget, deaths = RestartBudget(), 0
        while True:
            self._processes.add(handle := RunnerHandle(self._config, lease.placement if lease else None))
            try:
                is_routed = self.routes is not None
                handle.location = await handle.actor.prepare.remote(number, self._models, self.files, is_routed)
                if self.workflows:
                    async with clock.timeout(IMPORT_S):
                        await handle.actor.import_workflows.remote(list(self.workflows.values()))
                now = time.time()
                state = self.states.setdefault(number, {"workflow_id": None, "begin_time": now, "terminate_time": now})
                if ask_model:
                    with own_errors():
                        state["model_version"] = await handle.actor.model_version.remote()
                return handle
            except BaseException as error:
                self._kill(handle)
                if not isinstance(error, (*DEATHS, TimeoutError, ActorUnschedulableError)):
                    raise
                self.workflows.clear()  # if an import was the cause, only that workflow's tasks must fail
                deaths += 1
                if budget.record_failure(0):  # a process that never starts makes no progress
                    died = f"Runner {number} has died {deaths} times in a row while starting"
                    raise RunError(f"{died}. Ray says: {error}") from None

    async def _serve(self, number: int, handle: RunnerHandle, notice: DrainNotice) -> bool:
        """Use the process until it is exhausted, stuck, dead or out of time on its node, and take it out of the queue.

        Returns whether it is still alive, and so must be retired.
        """
        queue, is_alive = self._queue, False
        loops = self._collect(number, handle), self._watch(number, handle), self._drain(number, notice)
        tasks = [*map(asyncio.create_task, loops)]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            diagnosis = done.pop().result()
        except DEATHS as error:
            if handle.watched.has_frozen:
                queue.runner_froze(number)
            elif await self._has_lost_its_node(number, handle, notice):
                queue.node_left(number)
            else:
                queue.runner_died(number, f"The runner died, perhaps for lack of memory: {first_line(error)}")
        else:
            if is_alive := diagnosis is None:
                queue.node_left(number)  # if it is exhausted, no attempt is left on it
            else:
                self._count_hold_ups()
                queue.runner_stuck(number, *diagnosis, clock.now())
        finally:
            for task in tasks:
                task.cancel()
                task.add_done_callback(lambda task: task.cancelled() or task.exception())  # several may see a death
        if not is_alive:
            self._kill(handle)
        self._dismiss(number)
        self.dispatch()
        return is_alive

    async def _collect(self, number: int, handle: RunnerHandle) -> Diagnosis | None:
        """Pass the runner's outcomes to the queue. Returns once the runner is exhausted."""
        queue = self._queue
        while not queue.is_exhausted(number):
            outcomes, state, is_last, stops, episodes = await handle.actor.collect.remote()
            for attempt_id, episode in episodes:
                if attempt := queue.running.get(attempt_id):
                    self.on_episode(attempt.subtask.task.number, episode)
            for stop in stops:
                queue.hold_up(stop.seconds, number)
                if stop.message:
                    watchdog.report(stop.message)
            self._count_hold_ups()
            for attempt_id, payload in outcomes:
                attempt = queue.running.get(attempt_id)
                outcome = handle.unpack_outcome(payload, attempt) if attempt else None
                if queue.finish(number, attempt_id, outcome) and attempt and outcome and outcome.lost_store:
                    self.store_reach.report(attempt, outcome, handle.location["node"])
            self.states[number].update(state)
            if outcomes and queue.is_idle(number):
                self.states[number]["terminate_time"] = time.time()
            self.dispatch()
            if is_last:  # it has been found stuck, and `_watch` is about to return the diagnosis
                await asyncio.Event().wait()
        return None

    async def _watch(self, number: int, handle: RunnerHandle) -> Diagnosis | None:
        """Ask the runner about each overdue attempt. Returns once the runner is stuck."""
        while True:
            await handle.alarm.wait()
            handle.alarm.clear()
            for attempt in sorted(self._queue.attempts_on(number), key=lambda attempt: attempt.due):
                if attempt.due > clock.now():
                    handle.set_alarm(attempt.due)
                    break
                if diagnosis := await handle.diagnose(attempt):
                    return diagnosis
                handle.set_alarm(clock.now() + RETRY_S)  # it may have time left, or not have arrived

    async def _drain(self, number: int, notice: DrainNotice) -> Diagnosis | None:
        """Give the runner no more work once its node drains. Returns at the deadline, or at once if it is idle."""
        await notice.given.wait()
        self._queue.close_runner(number)
        if not self._queue.is_idle(number):
            await notice.due.wait()
        return None

    async def _has_lost_its_node(self, number: int, handle: RunnerHandle, notice: DrainNotice) -> bool:
        self._queue.close_runner(number)
        if notice.given.is_set() or not handle.is_remote or self._queue.is_idle(number):
            return notice.given.is_set()
        return not await unless_set(accepts_tasks(handle.location["node"]), notice.given)

    async def _retire(self, handle: RunnerHandle, notice: DrainNotice) -> None:
        if not notice.due.is_set():
            await unless_set(handle.retire(), notice.due)
        if notice.due.is_set():
            await handle.abandon()
        self._kill(handle)

    def _admit(self, number: int, handle: RunnerHandle) -> None:
        self.ready[number] = handle
        if self.routes:
            handle.route(self.routes)
        self._queue.runner_ready(number)

    def _dismiss(self, number: int) -> None:
        del self.ready[number]
        if self.states[number]["terminate_time"] is None:
            self.states[number]["terminate_time"] = time.time()

    def _kill(self, handle: RunnerHandle) -> None:
        self._processes.discard(handle)
        handle.kill()

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Run it in the background until `stop`. If it raises, that is the pool's `fault`."""

        def ended(task: asyncio.Task[Any]) -> None:
            self._background.discard(task)
            if not task.cancelled() and task.exception():
                self.fault = task.exception()
                self._on_change()

        self._background.add(task := asyncio.create_task(work))
        task.add_done_callback(ended)
        return task


def _held_up_s() -> float:
    """Runners go on while the driver alone is suspended, but then no engine gets new weights, or is replaced."""
    return clock.suspended_s() + watchdog.stopped_s()
