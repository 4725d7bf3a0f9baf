"""One attempt, as a runner carries it out. Whatever the workflow does or raises becomes an outcome.

An answer that comes after the limit is dropped, even from a workflow that has swallowed its cancellation. The
outcome of a stopped attempt is given only once its calls have ended, and their requests have left the engine.
"""

import asyncio
import copy
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import groupby
from numbers import Real
from typing import Any

from tidemill.core.errors import InputError, TaskDropped, TidemillError
from tidemill.core.experience import EID, Experience
from tidemill.core.user_code import describe, user_stack, user_traceback
from tidemill.rollout.messages import Order
from tidemill.rollout.payload import unpack, unpack_code
from tidemill.rollout.results import Outcome, Run, mean_by_name, timed_out
from tidemill.rollout.runner.rows import oldest_versions, to_columns
from tidemill.rollout.runner.workflow_loop import threads_finished
from tidemill.rollout.scheduler.work import GRACE_S
from tidemill.serving.requests import Requests
from tidemill.serving.router import Replicas
from tidemill.serving.wrapper import ModelWrapper, Scalar
from tidemill.store.client import Client
from tidemill.workflows.workflow import WORKFLOWS, Task, Workflow

Runs = tuple[int, ...]

PLAIN_THREAD = "workflow"
IMPORT_S = 30.0
"""How long importing a workflow may take, if that is more than its attempt's limit."""
CANCELLING_S = 0.5
"""How long an engine gets to confirm that it has cancelled a request."""
# A timer that fires this late was held up by code that blocked the event loop.
_HELD_UP_S = 0.25
# How long a full store is waited for. Not long: while a step is being sampled, nothing may come to clear it.
_ROOM_S = 10.0


@dataclass
class Workshop:
    """What the attempts on one runner share."""

    models: Sequence[Replicas]
    """The replicas of the model, and then those of each auxiliary model."""
    report_state: Callable[[dict[str, Scalar]], None]
    store: Client | None = None
    kept: dict[type[Workflow], list[tuple[Workflow, list[ModelWrapper]]]] = field(default_factory=dict)
    # Always the same thread, since a kept workflow may hold something that is tied to it.
    plain_thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, PLAIN_THREAD))


class _Late(Exception):
    """A call ended after its limit. The argument says where it was then, if that is known."""


class Execution:
    def __init__(self, order: Order, workshop: Workshop) -> None:
        self._order = order
        self._workshop = workshop
        self._lanes: list[asyncio.Task[None]] = []
        self._results: dict[Runs, list[Experience] | BaseException] = {}
        self._requests: set[Requests] = set()  # of the calls that haven't succeeded
        self._cancelling: list[Any] = []
        self._is_stopped = self._has_expired = self._held_up = False
        self.due = 0.0
        """When it will be overdue, by a clock that starts once its workflow is imported. 0 until it has begun."""

    async def outcome(self) -> Outcome:
        try:
            return await self._run()
        except (Exception, SystemExit) as error:  # outside any one run: in opening the task, or in the store
            return Outcome(list(self._order.runs), describe(error))

    def stop(self) -> None:
        """Cancel the calls. A plain one can't be, and goes on until its runner is killed."""
        if not self._is_stopped:
            self._is_stopped = True
            for lane in self._lanes if self._lanes and self._kind.is_async else []:
                lane.cancel()
            self._cancelling += self.cancel_requests()

    def cancel_requests(self) -> list[Any]:
        """From any thread. Returns Ray's references to them."""
        return [reference for requests in list(self._requests) for reference in requests.close()]

    async def _run(self) -> Outcome:
        order, self.due = self._order, time.monotonic() + IMPORT_S
        self._kind = WORKFLOWS.get(unpack_code(order.workflow))
        kind, task = self._kind, unpack(order.task)
        self._unused_tasks, self._is_split = [task], len(order.runs) < task.repeat_times
        is_eval = task.is_eval
        calls: list[Runs] = [order.runs] if kind.can_repeat else [(run,) for run in order.runs]

        started = time.monotonic()
        self._deadline = started + order.limit_s
        self.due = self._deadline + (GRACE_S if kind.is_async else 0)
        # A workflow that is kept does its runs in turn, or the runner would have to build one for each.
        lanes = [[call] for call in calls] if kind.is_async and not kind.can_reset else [calls]
        self._lanes = [asyncio.create_task(self._work_through(lane)) for lane in lanes]
        timer = asyncio.get_running_loop().call_later(order.limit_s, self._expire) if kind.is_async else None
        await asyncio.wait(self._lanes)
        if timer:
            timer.cancel()
        outcome, experiences = self._sum_up(calls, time.monotonic() - started)

        if outcome.failed_runs and (references := self._cancelling + self.cancel_requests()):
            ended = asyncio.gather(*references, return_exceptions=True)
            await asyncio.wait([ended], timeout=CANCELLING_S)
        if self._has_expired:
            await threads_finished()  # if they never do, the runner is found stuck
        if (store := self._workshop.store) and experiences:
            columns = to_columns(experiences)
            outcome.rows = await store.put_async(
                columns,
                global_step=order.step,
                group=order.number,
                policy_version=oldest_versions(columns, order.step),
                timeout=min(_ROOM_S, max(0.0, self._deadline - time.monotonic())),
            )
        elif not is_eval:
            outcome.experiences = experiences
        return outcome

    def _expire(self) -> None:
        if not self._is_stopped:
            self._has_expired = True
            self._held_up = time.monotonic() > self._deadline + _HELD_UP_S
            self.stop()

    async def _work_through(self, calls: list[Runs]) -> None:
        for runs in calls:
            if self._is_stopped:
                return
            result: list[Experience] | BaseException
            try:
                if self._kind.is_async:
                    workflow, models = self._workflow(runs)
                    result = self._accept(workflow, models, runs, await workflow.run_async())
                else:
                    thread = self._workshop.plain_thread
                    result = await asyncio.get_running_loop().run_in_executor(thread, self._call_plain, runs)
            except BaseException as error:  # exit() too is the workflow's failure, and not the runner's
                result = error
            if time.monotonic() >= self._deadline:
                if self._kind.is_async:
                    self._expire()  # if it was this call that kept the timer from firing
                frames = result.__traceback__ if isinstance(result, BaseException) else None
                self._results[runs] = _Late(user_stack(traceback.extract_tb(frames)))
                return
            if not self._is_stopped:
                self._results[runs] = result

    def _call_plain(self, runs: Runs) -> list[Experience]:
        workflow, models = self._workflow(runs)
        try:
            return self._accept(workflow, models, runs, workflow.run())
        except StopIteration as error:  # which a future refuses to carry
            raise TidemillError(user_traceback(error)) from None

    def _workflow(self, runs: Runs) -> tuple[Workflow, list[ModelWrapper]]:
        kind, workshop = self._kind, self._workshop
        # Each call has a task of its own, which it may change.
        task: Task = self._unused_tasks.pop() if self._unused_tasks else unpack(self._order.task)
        task.workflow = task.workflow or kind
        kept = workshop.kept[kind].pop() if workshop.kept.get(kind) else None
        models = kept[1] if kept else [ModelWrapper(Requests(replicas)) for replicas in workshop.models]
        for model in models:
            is_trained = model is models[0]
            model._begin(task.rollout_args if is_trained else {}, task.seed if is_trained else None, runs)
            model._report_state = workshop.report_state
            self._requests.add(model._requests)
        if kept:
            workflow = kept[0]
            workflow.task = task
            workflow.reset(task)
        else:
            workflow = kind(task=task, model=models[0], auxiliary_models=models[1:])
        if kind.can_repeat:
            workflow.set_repeat_times(len(runs), runs[0])
        return workflow, models

    def _accept(self, workflow: Workflow, models: list[ModelWrapper], runs: Runs, returned: Any) -> list[Experience]:
        kind, order = self._kind, self._order
        if not (returned and isinstance(returned, list) and all(isinstance(each, Experience) for each in returned)):
            raise InputError(f"{kind.__name__} must return a list of experiences, not {returned!r:.80}.")
        experiences = [copy.copy(each) for each in returned]  # a workflow may return one object again and again
        for each in experiences:
            each.eid = EID(order.batch, order.number, each.eid.run if kind.can_repeat else runs[0], each.eid.step)
        # Where the task is split, such a run would pass for one of another piece.
        if self._is_split and (strays := {each.eid.run for each in experiences}.difference(runs)):
            raise InputError(
                f"{kind.__name__} was to make runs {runs[0]} to {runs[-1]}, but gave one the eid.run {strays.pop()!r}. "
                "Number them from self.run_id_base."
            )
        if not self._is_stopped:
            self._requests.difference_update(model._requests for model in models)
            if kind.can_reset:
                self._workshop.kept.setdefault(kind, []).append((workflow, models))
        return experiences

    def _sum_up(self, calls: list[Runs], seconds: float) -> tuple[Outcome, list[Experience]]:
        outcome, experiences = Outcome(seconds=seconds, held_up=self._held_up), []
        for runs in calls:
            result = self._results.get(runs, _Late(""))
            if isinstance(result, list):
                experiences += result
                continue
            outcome.failed_runs += runs
            outcome.timed_out |= isinstance(result, _Late)
            if outcome.error is None or isinstance(result, TaskDropped):
                is_late = isinstance(result, _Late)
                outcome.error = timed_out(self._order.limit_s, str(result)) if is_late else describe(result)
                outcome.dropped = isinstance(result, TaskDropped)
        experiences.sort(key=lambda experience: experience.eid.run)
        outcome.runs = [_run(list(steps)) for _, steps in groupby(experiences, lambda experience: experience.eid.run)]
        return outcome, experiences


def _run(steps: list[Experience]) -> Run:
    """Its reward is that of its last step that has one."""
    rewards = [step.reward for step in sorted(steps, key=lambda step: step.eid.step) if step.reward is not None]
    numbers = ({k: float(v) for k, v in step.metrics.items() if _is_number(v)} for step in steps if step.metrics)
    return Run(float(rewards[-1]) if rewards else None, mean_by_name(numbers))


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or getattr(value, "shape", None) == ()
