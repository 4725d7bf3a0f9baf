"""A runner's assignments, from their arrival to their outcome. The inbox lives on the workflows' event loop."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any

from ray.exceptions import RayError

from tidemill.core.errors import TidemillError
from tidemill.core.process import clock
from tidemill.core.user_code import describe
from tidemill.rollout.messages import Assignment
from tidemill.rollout.payload import pack
from tidemill.rollout.results import Outcome
from tidemill.rollout.runner.execution import Execution, RunnerContext
from tidemill.rollout.runner.outbox import Outbox
from tidemill.rollout.runner.workflow_loop import WorkflowLoop
from tidemill.serving.router import Requests

_LEAST_INTERVAL_S = 0.01


class Inbox:
    def __init__(self, loop: WorkflowLoop, context: RunnerContext, outbox: Outbox) -> None:
        self._loop = loop
        self._context = context
        self._outbox = outbox
        self._executions: dict[int, Execution] = {}
        self._out_of_order: dict[int, tuple[Sequence[Assignment], Sequence[int]]] = {}
        self._next_number = 0
        self._has_had_work = asyncio.Event()

    def receive(self, number: int, assignments: Sequence[Assignment], cancelled: Sequence[int]) -> None:
        """Submissions are numbered from 0, and handled in that order, since Ray may reorder them."""
        self._out_of_order[number] = assignments, cancelled
        while self._next_number in self._out_of_order:
            assignments, cancelled = self._out_of_order.pop(self._next_number)
            self._next_number += 1
            for attempt in cancelled:
                if attempt in self._executions:
                    self._executions[attempt].stop()
            for assignment in assignments:
                self._executions[assignment.attempt] = Execution(assignment, self._context)
                self._loop.start(self._execute(assignment), assignment.attempt)
        self._has_had_work.set()

    def has_time_left(self, attempt: int) -> bool:
        """Any thread may call this."""
        execution = self._executions.get(attempt)
        return execution is not None and clock.now() < execution.due

    def cancel_requests(self) -> list[Any]:
        """Cancel the requests of every attempt, from any thread. Returns Ray's references to them."""
        return [reference for each in list(self._executions.values()) for reference in each.cancel_requests()]

    async def follow_version(self, interval_s: float) -> None:
        """Poll the model's version while there is work. Asking for every task would cost more than a short task."""
        while True:
            if not self._executions:
                await self._has_had_work.wait()
            self._has_had_work.clear()
            with contextlib.suppress(TidemillError, RayError):  # the workflows will find that too
                (version,) = await Requests(self._context.routers[0]).get_async("get_model_version", [((), {})])
                self._outbox.add_state({"model_version": version})
            await asyncio.sleep(max(interval_s, _LEAST_INTERVAL_S))

    async def _execute(self, assignment: Assignment) -> None:
        outcome = await self._executions[assignment.attempt].outcome()
        try:
            payload = pack(outcome)
        except Exception as error:
            message = f"The workflow's experiences can't be pickled: {describe(error)}"
            payload = pack(Outcome(list(assignment.rollouts), message))
        del self._executions[assignment.attempt]
        self._outbox.add_outcome(assignment.attempt, payload)
