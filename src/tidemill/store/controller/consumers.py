"""The `get_meta` calls that wait at a controller. They are retried when their step changes, the oldest first."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from tidemill.store.controller.index import Index
from tidemill.store.errors import StoreError
from tidemill.store.protocol import wire
from tidemill.store.protocol.rpc_server import CallId, HandlerResult
from tidemill.store.protocol.wire import Response


@dataclass(slots=True)
class _Waiter:
    call: wire.Lease
    future: asyncio.Future[Response | None]
    since: float


_WaitQueue = OrderedDict[CallId, _Waiter]
"""The waiters of one step that have the same query, so that only the first needs to be tried."""


class WaitingConsumers:
    def __init__(self, index: Index, reply: Callable[[CallId, Response], None]) -> None:
        self._index = index
        self._reply = reply
        self._waiting: dict[int, dict[Hashable, _WaitQueue]] = {}
        self.wait_s = 0.0

    def __len__(self) -> int:
        return sum(len(queue) for queues in self._waiting.values() for queue in queues.values())

    def lease(self, call: wire.Lease, call_id: CallId) -> HandlerResult:
        query = call.query
        if query.count % query.group_size:
            raise StoreError(f"A batch_size of {query.count} is not a whole number of groups of {query.group_size}.")
        if query.rank >= query.ranks:
            raise StoreError("A rank must be less than the number of ranks.")
        if query.ranks > 1 and query.token_field not in query.fields:
            raise StoreError("The field whose tokens are to be shared out must be one of the data_fields.")
        response = self._try(call, call_id)
        if query.ranks > 1:
            self.wake(call.step)  # this call may have assigned shares to ranks that are waiting
        if response:
            return response

        loop = asyncio.get_running_loop()
        waiter = _Waiter(call, loop.create_future(), loop.time())
        timer = loop.call_later(min(call.timeout_s, 1e9), self._time_out, waiter)
        key = (call.task_name, query, call.after if isinstance(call, wire.Offer) else None)
        queues = self._waiting.setdefault(call.step, {})
        queues.setdefault(key, _WaitQueue())[call_id] = waiter

        def dequeue(_: object) -> None:
            timer.cancel()
            self.wait_s += loop.time() - waiter.since
            del queues[key][call_id]
            if not queues[key]:
                del queues[key]
            if not queues:
                del self._waiting[call.step]

        waiter.future.add_done_callback(dequeue)
        return waiter.future

    def wake(self, step: int | None = None) -> None:
        """Retry the waiters of this step, or of all steps."""
        for each in self._waiting if step is None else self._waiting.keys() & {step}:
            # Repeat if a split has assigned a share to a rank that was skipped earlier in this pass.
            while self._serve(self._waiting[each]):
                pass

    def _serve(self, queues: dict[Hashable, _WaitQueue]) -> bool:
        has_split = False
        for key, queue in list(queues.items()):
            for call_id, waiter in queue.items():
                if waiter.future.done():
                    continue
                if not (response := self._try(waiter.call, call_id)):
                    break
                self._reply(call_id, response)  # at once, so that it precedes the reply to the producer
                waiter.future.set_result(None)
                has_split |= waiter.call.query.ranks > 1
                queues[key] = queues.pop(key)  # move it to the end, so that the queues are served round-robin
        return has_split

    def _try(self, call: wire.Lease, call_id: CallId) -> Response | None:
        try:
            if isinstance(call, wire.Offer):
                return self._index.offer(call)
            reply = self._index.lease(call, call_id)
        except StoreError as error:
            return Response.failure(error)
        return Response(reply) if reply else None

    def _time_out(self, waiter: _Waiter) -> None:
        if not waiter.future.done():
            waiter.future.set_result(Response.failure(TimeoutError(self._index.shortfall(waiter.call))))
