"""The orders that a runner has, from their arrival to their outcome. It lives on the workflows' event loop."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from typing import Any

from ray.exceptions import RayError

from tidemill.core.errors import TidemillError
from tidemill.core.user_code import describe
from tidemill.rollout.messages import Order
from tidemill.rollout.payload import pack
from tidemill.rollout.results import Outcome
from tidemill.rollout.runner.execution import Execution, Workshop
from tidemill.rollout.runner.outbox import Outbox
from tidemill.rollout.runner.workflow_loop import WorkflowLoop
from tidemill.serving.requests import Requests

_LEAST_INTERVAL_S = 0.01


class Inbox:
    def __init__(self, loop: WorkflowLoop, workshop: Workshop, outbox: Outbox) -> None:
        self._loop = loop
        self._workshop = workshop
        self._outbox = outbox
        self._executions: dict[int, Execution] = {}
        self._early: dict[int, tuple[Sequence[Order], Sequence[int]]] = {}
        self._next_number = 0
        self._has_had_work = asyncio.Event()

    def receive(self, number: int, orders: Sequence[Order], cancelled: Sequence[int]) -> None:
        """Deliveries are numbered from 0, and opened in that order, since Ray may reorder them."""
        self._early[number] = orders, cancelled
        while self._next_number in self._early:
            orders, cancelled = self._early.pop(self._next_number)
            self._next_number += 1
            for attempt in cancelled:
                if attempt in self._executions:
                    self._executions[attempt].stop()
            for order in orders:
                self._executions[order.attempt] = Execution(order, self._workshop)
                self._loop.start(self._execute(order), order.attempt)
        self._has_had_work.set()

    def has_time_left(self, attempt: int) -> bool:
        """From any thread."""
        execution = self._executions.get(attempt)
        return execution is not None and time.monotonic() < execution.due

    def cancel_requests(self) -> list[Any]:
        """Of every attempt, from any thread. Returns Ray's references to them."""
        return [reference for each in list(self._executions.values()) for reference in each.cancel_requests()]

    async def follow_version(self, interval_s: float) -> None:
        """Ask the model while there is work, but only so often: asking for every task would cost more than the task."""
        while True:
            if not self._executions:
                await self._has_had_work.wait()
            self._has_had_work.clear()
            with contextlib.suppress(TidemillError, RayError):  # the workflows will find that too
                (version,) = await Requests(self._workshop.models[0]).get_async("get_model_version", [((), {})])
                self._outbox.add_state({"model_version": version})
            await asyncio.sleep(max(interval_s, _LEAST_INTERVAL_S))

    async def _execute(self, order: Order) -> None:
        outcome = await self._executions[order.attempt].outcome()
        try:
            parcel = pack(outcome)
        except Exception as error:
            parcel = pack(Outcome(list(order.runs), f"The workflow's experiences can't be pickled: {describe(error)}"))
        del self._executions[order.attempt]
        self._outbox.add_outcome(order.attempt, parcel)
