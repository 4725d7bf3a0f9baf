"""The Ray actor that runs workflows. Whatever a workflow raises becomes an outcome: only a dead runner raises."""

import asyncio
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from numbers import Real
from typing import Any

import cloudpickle

from tidemill.core.errors import InputError, TaskDropped, TidemillError
from tidemill.core.experience import Experience
from tidemill.core.user_code import user_traceback
from tidemill.rollout.queue import BatchId, step_of
from tidemill.rollout.results import Outcome, mean_by_name
from tidemill.rollout.rows import to_columns
from tidemill.serving.wrapper import ModelWrapper
from tidemill.store.client import connect
from tidemill.workflows.workflow import WORKFLOWS, Task, Workflow


@dataclass(frozen=True)
class Order:
    """One attempt at some of a task's runs."""

    pickled_task: bytes
    batch: BatchId
    number: int
    runs: tuple[int, ...]
    timeout_s: float


def timed_out(seconds: float) -> str:
    return f"The attempt took more than {seconds:g} s. If that is to be expected, raise scheduler.max_timeout."


class Runner:
    def __init__(self, search_path: list[str], store: str | None) -> None:
        # So that classes from the driver's script or test file can be imported here too.
        sys.path += [entry for entry in search_path if entry not in sys.path]
        self._store = connect(store) if store else None
        self._idle: dict[type[Workflow], list[tuple[Workflow, list[ModelWrapper]]]] = {}

    async def attach(self, models: Sequence[Any]) -> None:
        """Take the model's handle, and then those of the auxiliary models."""
        self._models = models

    async def run(self, order: Order) -> Outcome:
        try:
            return await self._attempt(order)
        except Exception as error:  # outside any one run: in unpickling the task, or in the store
            return Outcome(list(order.runs), _describe(error))

    async def _attempt(self, order: Order) -> Outcome:
        task: Task = cloudpickle.loads(order.pickled_task)
        kind = WORKFLOWS.get(task.workflow)
        calls = [order.runs] if kind.can_repeat else [(run,) for run in order.runs]
        if kind.is_async:
            results = await asyncio.gather(*(self._call(kind, order, runs) for runs in calls))
        else:
            results = [await self._call(kind, order, runs) for runs in calls]

        outcome, experiences = Outcome(), []
        for runs, result in zip(calls, results, strict=True):
            if isinstance(result, list):
                experiences += result
            else:
                outcome.failed_runs += runs
                if not outcome.dropped:
                    outcome.error, outcome.dropped = _describe(result), isinstance(result, TaskDropped)
        experiences.sort(key=lambda experience: experience.eid.run)
        for _, steps in groupby(experiences, lambda experience: experience.eid.run):
            numbers = ({k: float(v) for k, v in step.metrics.items() if isinstance(v, Real)} for step in steps)
            outcome.run_metrics.append(mean_by_name(numbers))
        if self._store and experiences:
            outcome.rows = await self._store.put_async(to_columns(experiences), global_step=step_of(order.batch) or 0)
        elif not task.is_eval:
            outcome.experiences = experiences
        return outcome

    async def _call(
        self, kind: type[Workflow], order: Order, runs: tuple[int, ...]
    ) -> list[Experience] | BaseException:
        """One call of the workflow: its experiences, or what it raised."""
        limit = asyncio.timeout(order.timeout_s)
        try:
            # Each call has a task of its own, which it may change.
            workflow, models = self._workflow(kind, cloudpickle.loads(order.pickled_task), runs)
            if kind.is_async:
                async with limit:
                    experiences = await workflow.run_async()
            else:  # a thread can't be stopped, so there the scheduler keeps the time
                experiences = await asyncio.to_thread(workflow.run)
            if not (
                experiences and isinstance(experiences, list) and all(isinstance(e, Experience) for e in experiences)
            ):
                raise InputError(f"{kind.__name__} must return a list of experiences, not {experiences!r:.80}.")
        except (Exception, SystemExit) as error:
            return TidemillError(timed_out(order.timeout_s)) if limit.expired() else error
        if kind.can_reset:
            self._idle.setdefault(kind, []).append((workflow, models))
        for experience in experiences:
            experience.eid.batch, experience.eid.task = order.batch, order.number
            if not kind.can_repeat:
                experience.eid.run = runs[0]
        return experiences

    def _workflow(self, kind: type[Workflow], task: Task, runs: tuple[int, ...]) -> tuple[Workflow, list[ModelWrapper]]:
        kept = self._idle[kind].pop() if self._idle.get(kind) else None
        models = kept[1] if kept else [ModelWrapper(model) for model in self._models]
        models[0]._begin(task.rollout_args, task.seed, runs)
        for auxiliary in models[1:]:
            auxiliary._begin({}, None, runs)
        if kept:
            workflow = kept[0]
            workflow.task = task
            workflow.reset(task)
        else:
            workflow = kind(task=task, model=models[0], auxiliary_models=models[1:])
        if kind.can_repeat:
            workflow.set_repeat_times(len(runs), runs[0])
        return workflow, models


def _describe(error: BaseException) -> str:
    return str(error) if isinstance(error, TidemillError) else user_traceback(error)
