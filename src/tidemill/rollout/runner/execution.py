"""One attempt, as a runner carries it out. Whatever the workflow does or raises becomes an outcome.

An answer that comes after the limit is dropped, even from a workflow that has swallowed its cancellation. The
outcome of a stopped attempt is given only once its calls have ended, and their requests have left the engine.
"""

import asyncio
import copy
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from numbers import Real
from typing import Any

from tidemill.core.errors import InputError, TaskDropped, TidemillError, UserCodeError
from tidemill.core.experience import EID, Experience
from tidemill.core.numbers import as_float
from tidemill.core.process import clock
from tidemill.core.scores import TIMED_OUT, Score
from tidemill.core.text_files import encodable
from tidemill.core.user_code import describe, user_stack, user_traceback
from tidemill.rewards import pool
from tidemill.rewards.reward import Grade, Reward
from tidemill.rollout.messages import GRACE_S, IMPORT_S, Assignment
from tidemill.rollout.payload import unpack, unpack_code
from tidemill.rollout.results import Outcome, RolloutResult, mean_by_name, timeout_message
from tidemill.rollout.runner.rows import Row, oldest_versions, to_columns, unscored_summaries
from tidemill.rollout.runner.workflow_loop import threads_finished
from tidemill.serving.router import Requests
from tidemill.serving.wrapper import ModelWrapper, Scalar
from tidemill.store.client import Client
from tidemill.store.errors import StaleRowsError, UnavailableError
from tidemill.workflows.finished import FinishedEpisode, FinishedEpisodes
from tidemill.workflows.workflow import WORKFLOWS, Task, Workflow

RolloutNumbers = tuple[int, ...]
"""The rollouts that one call of a workflow makes."""

SYNC_THREAD = "workflow"
CANCELLING_S = 0.5
"""How long an engine gets to confirm that it has cancelled a request."""
# A timer that fires this late was delayed by code that blocked the event loop.
_BLOCKED_S = 0.25
# How long a write waits for a full store. It is short, since nothing may clear the store while a step is sampled.
_FULL_STORE_S = 10.0
# How long an attempt that has ended in time may take over its write, in which it may have to find the store frozen.
_WRITING_S = 60.0


@dataclass
class RunnerContext:
    """What the attempts on one runner share."""

    routers: Sequence[Any]
    """What `requests` takes: the policy's router, and then that of each auxiliary model."""
    report_state: Callable[[dict[str, Scalar]], None]
    store: tuple[str, Client] | None = None
    """With its address."""
    reusable: dict[type[Workflow], list[tuple[Workflow, list[ModelWrapper]]]] = field(default_factory=dict)
    """The idle instances of workflows that have `can_reset`."""
    # Always the same thread, since a reused workflow may hold something that is tied to it.
    sync_thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, SYNC_THREAD))
    requests: Callable[[Any], Requests] = Requests
    grade: Grade = pool.grade
    report_episode: Callable[[int, FinishedEpisode], None] | None = None
    """It takes the attempt's id too."""


class _TimedOut(Exception):
    """A call ended after its limit. The argument is its stack at that time, if that is known."""


class Execution:
    def __init__(self, assignment: Assignment, context: RunnerContext) -> None:
        self._assignment = assignment
        self._context = context
        self._workers: list[asyncio.Task[None]] = []
        self._results: dict[RolloutNumbers, list[Experience] | BaseException] = {}
        self._requests: set[Requests] = set()  # only of the calls that haven't succeeded
        self._cancelled_requests: list[Any] = []
        self._sampled: dict[RolloutNumbers, list[tuple[int, Experience]]] = {}  # what each call has sampled
        self._scored: dict[RolloutNumbers, list[tuple[str, Score]]] = {}  # and the texts that it has scored itself
        self._finished: FinishedEpisodes | None = None
        self._is_stopped = self._has_expired = self._loop_blocked = False
        self.due = 0.0
        """When it will be overdue, by a clock that starts once its workflow is imported. 0 until it has begun."""

    async def outcome(self) -> Outcome:
        try:
            outcome = await self._run()
        except (Exception, SystemExit) as error:  # outside any one rollout: in unpacking the task, or in the store
            outcome = Outcome(list(self._assignment.rollouts), describe(error))
        if outcome.error:
            outcome.failed_turns = self._failed_turns(outcome.failed_rollouts)
        return outcome

    def stop(self) -> None:
        """Cancel the calls. A sync one can't be cancelled, and goes on until its runner is killed."""
        if not self._is_stopped:
            self._is_stopped = True
            for worker in self._workers if self._workers and self._kind.is_async else []:
                worker.cancel()
            self._cancelled_requests += self.cancel_requests()

    def cancel_requests(self) -> list[Any]:
        """Any thread may call this. Returns Ray's references to the requests."""
        return [reference for requests in list(self._requests) for reference in requests.close()]

    async def _run(self) -> Outcome:
        assignment, self.due = self._assignment, clock.now() + IMPORT_S
        self._kind = WORKFLOWS.get(unpack_code(assignment.workflow))
        kind, task, rollouts = self._kind, unpack(assignment.task), assignment.rollouts
        self._unused_tasks, self._is_split = [task], len(rollouts) < task.repeat_times
        is_eval, report = task.is_eval, self._context.report_episode
        if task._finished is not None and report and (kind.can_repeat or task.repeat_times > 1):
            self._finished = FinishedEpisodes(task._finished, partial(report, assignment.attempt))
        calls: list[RolloutNumbers] = [rollouts] if kind.can_repeat else [(rollout,) for rollout in rollouts]

        started = clock.now()
        self._deadline = started + assignment.limit_s
        self.due = self._deadline + (GRACE_S if kind.is_async else 0)
        # A reusable workflow's calls go one after another, or the runner would have to build an instance for each.
        queues = [[call] for call in calls] if kind.is_async and not kind.can_reset else [calls]
        self._workers = [asyncio.create_task(self._make_calls(queue)) for queue in queues]
        timer = asyncio.get_running_loop().call_later(assignment.limit_s, self._expire) if kind.is_async else None
        await asyncio.wait(self._workers)
        if timer:
            timer.cancel()
        outcome, experiences = self._summarise(calls, clock.now() - started)

        if outcome.failed_rollouts and (references := self._cancelled_requests + self.cancel_requests()):
            ended = asyncio.gather(*references, return_exceptions=True)
            await asyncio.wait([ended], timeout=CANCELLING_S)
        if self._has_expired:
            await threads_finished()  # if they never do, the runner is found stuck
        if self._context.store and experiences:
            return await self._write(to_columns(experiences), outcome)
        if not is_eval:
            outcome.experiences = experiences
        return outcome

    async def _write(self, columns: dict[str, list[Any]], outcome: Outcome) -> Outcome:
        """It is tried twice, since only the connection may have failed, or there may be a new store by then."""
        assignment, self.due = self._assignment, max(self.due, clock.now() + _WRITING_S)
        for _ in range(2):
            assert self._context.store
            address, store = self._context.store
            try:
                outcome.rows = await store.put_async(
                    columns,
                    global_step=assignment.step,
                    group=assignment.task_number,
                    policy_version=oldest_versions(columns, assignment.step),
                    timeout=min(_FULL_STORE_S, max(0.0, self._deadline - clock.now())),
                )
                return outcome
            except (UnavailableError, StaleRowsError) as error:
                failure = Outcome(list(assignment.rollouts), str(error), lost_store=address)
        return failure

    def _expire(self) -> None:
        if not self._is_stopped:
            self._has_expired = True
            self._loop_blocked = clock.now() > self._deadline + _BLOCKED_S
            self.stop()

    async def _make_calls(self, calls: list[RolloutNumbers]) -> None:
        finished = None if self._kind.can_repeat else self._finished  # or else only the workflow knows its episodes
        for rollouts in calls:
            if self._is_stopped:
                return
            if finished and (played := finished.earlier(rollouts[0])):
                self._results[rollouts] = played[0]
                continue
            result: list[Experience] | BaseException
            started = clock.now()
            try:
                if self._kind.is_async:
                    workflow, models = self._workflow(rollouts)
                    result = self._accept(workflow, models, rollouts, await workflow.run_async())
                else:
                    thread = self._context.sync_thread
                    result = await asyncio.get_running_loop().run_in_executor(thread, self._call_sync, rollouts)
            except BaseException as error:  # exit() too is the workflow's failure, and not the runner's
                result = error
            if clock.now() >= self._deadline:
                if self._kind.is_async:
                    self._expire()  # in case it was this call that kept the timer from firing
                frames = result.__traceback__ if isinstance(result, BaseException) else None
                self._results[rollouts] = _TimedOut(user_stack(traceback.extract_tb(frames)))
                return
            if not self._is_stopped:
                self._results[rollouts] = result
                if finished and isinstance(result, list):
                    finished.keep(rollouts[0], (result, None), clock.now() - started)

    def _call_sync(self, rollouts: RolloutNumbers) -> list[Experience]:
        workflow, models = self._workflow(rollouts)
        try:
            return self._accept(workflow, models, rollouts, workflow.run())
        except StopIteration as error:  # a future can't hold this exception
            raise TidemillError(user_traceback(error)) from None

    def _workflow(self, rollouts: RolloutNumbers) -> tuple[Workflow, list[ModelWrapper]]:
        """Returns a new or a reset instance for one call, with its models."""
        kind, context = self._kind, self._context
        # Each call has a task of its own, which it may change.
        task: Task = self._unused_tasks.pop() if self._unused_tasks else unpack(self._assignment.task)
        task.workflow = task.workflow or kind
        reused = context.reusable[kind].pop() if context.reusable.get(kind) else None
        models = reused[1] if reused else [ModelWrapper(context.requests(router)) for router in context.routers]
        for model in models:
            is_policy = model is models[0]
            model._begin(task.rollout_args if is_policy else {}, task.seed if is_policy else None, rollouts)
            model._report_state = context.report_state
            self._requests.add(model._requests)
        self._sampled[rollouts] = models[0]._sampled
        self._scored[rollouts] = []
        if isinstance(reward := task.reward_fn, Reward):
            reward.turns, reward.grade, reward.auxiliary = models[0]._turns, context.grade, models[1:]
            reward.scored = self._scored[rollouts]
        if reused:
            workflow = reused[0]
            workflow.task = task
            workflow.reset(task)
        else:
            workflow = kind(task=task, model=models[0], auxiliary_models=models[1:])
        if kind.can_repeat:
            workflow.set_repeat_times(len(rollouts), rollouts[0])
            workflow._finished = self._finished
        return workflow, models

    def _accept(
        self, workflow: Workflow, models: list[ModelWrapper], rollouts: RolloutNumbers, returned: Any
    ) -> list[Experience]:
        """Checks what a call has returned, and gives its experiences their ids."""
        kind, batch, task = self._kind, self._assignment.batch, self._assignment.task_number
        if not (returned and isinstance(returned, list) and all(isinstance(each, Experience) for each in returned)):
            raise InputError(f"{kind.__name__} must return a list of experiences, not {returned!r:.80}.")
        experiences = [copy.copy(each) for each in returned]  # a workflow may return one object again and again
        for each in experiences:
            each.eid = EID(batch, task, each.eid.run if kind.can_repeat else rollouts[0], each.eid.step)
        _add_scores(experiences, self._scored[rollouts], is_one_rollout=len(rollouts) == 1)
        # Where the task is split, a misnumbered rollout would pass for one of another subtask.
        if self._is_split and (strays := {each.eid.run for each in experiences}.difference(rollouts)):
            raise InputError(
                f"{kind.__name__} was to make rollouts {rollouts[0]} to {rollouts[-1]}, but gave one the eid.run "
                f"{strays.pop()!r}. Number them from self.run_id_base."
            )
        if not self._is_stopped:
            self._requests.difference_update(model._requests for model in models)
            if kind.can_reset:
                self._context.reusable.setdefault(kind, []).append((workflow, models))
        return experiences

    def _failed_turns(self, failed: Sequence[int]) -> list[Row]:
        """If a reward function has failed on one response, the turns with that response have the error."""
        turns = unscored_summaries(
            each for rollouts, its in list(self._sampled.items()) if rollouts[0] in failed for each in list(its)
        )
        errors = [each for each in self._results.values() if isinstance(each, UserCodeError)]
        by_response = {response: encodable(str(error)) for error in errors for response in error.responses}
        return [turn | {"error": by_response.get(turn["response"], turn["error"])} for turn in turns]

    def _summarise(self, calls: list[RolloutNumbers], seconds: float) -> tuple[Outcome, list[Experience]]:
        outcome, experiences = Outcome(seconds=seconds, loop_blocked=self._loop_blocked), []
        for rollouts in calls:
            result = self._results.get(rollouts, _TimedOut(""))
            if isinstance(result, list):
                experiences += result
                continue
            is_late, is_dropped = isinstance(result, _TimedOut), isinstance(result, TaskDropped)
            outcome.failed_rollouts += rollouts
            outcome.timed_out |= is_late
            if outcome.error is None or is_dropped:
                outcome.error = timeout_message(self._assignment.limit_s, str(result)) if is_late else describe(result)
                outcome.dropped = is_dropped
        experiences.sort(key=lambda experience: experience.eid.run)
        outcome.rollouts = [_result_of(list(turns)) for _, turns in groupby(experiences, lambda each: each.eid.run)]
        return outcome, experiences


def _add_scores(turns: list[Experience], scored: list[tuple[str, Score]], *, is_one_rollout: bool) -> None:
    """A user's workflow may keep only the rewards. Each text's feedback and timeout go to the turns that said it."""
    for text, score in (each for each in scored if each[1].feedback or TIMED_OUT in each[1].parts):
        said = [turn for turn in turns if (turn.response_text or "").strip() == text.strip()]
        for turn in said or (turns[-1:] if is_one_rollout else []):
            turn.info = ({"feedback": score.feedback} if score.feedback else {}) | turn.info
            turn.metrics = {name: value for name, value in score.parts.items() if name == TIMED_OUT} | turn.metrics


def _result_of(turns: list[Experience]) -> RolloutResult:
    """A rollout's reward is that of its last turn that has one, and its metrics are means over its turns."""
    rewards = [turn.reward for turn in sorted(turns, key=lambda turn: turn.eid.step) if turn.reward is not None]
    numbers = ({k: as_float(v) for k, v in turn.metrics.items() if _is_number(v)} for turn in turns if turn.metrics)
    return RolloutResult(as_float(rewards[-1]) if rewards else None, mean_by_name(numbers))


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or getattr(value, "shape", None) == ()
