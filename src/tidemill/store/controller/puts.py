"""A controller's side of a put: acquire quota, allocate blocks on the units, publish them, and commit to the index.

A row is in the index only once its units have published it. Until publishing begins, a put can be aborted and leaves
nothing behind. From then on it completes, even if its client has disconnected.
"""

import asyncio
from collections.abc import Callable
from functools import partial

from tidemill.store.controller.index import Index, PendingPut, charge
from tidemill.store.controller.quota import LocalQuota, RemoteQuota
from tidemill.store.controller.unit_connections import Command, UnitConnections
from tidemill.store.errors import LostRowsError, StaleRowsError, StoreError
from tidemill.store.protocol import wire
from tidemill.store.protocol.rpc_server import DEFERRED, CallId, HandlerResult
from tidemill.store.protocol.wire import Bytes, ReplyHeader, Response, Sizes


class PutCoordinator:
    def __init__(
        self,
        index: Index,
        units: UnitConnections,
        quota: LocalQuota | RemoteQuota,
        reply: Callable[[CallId, Response], None],
        on_commit: Callable[[int], None],
    ) -> None:
        self._index = index
        self._units = units
        self._quota = quota
        self._reply = reply
        self._on_commit = on_commit
        self._acquired_bytes = 0
        self.opened: dict[CallId, PendingPut] = {}
        """The puts whose clients have yet to write their values and commit."""
        self.waiting = 0
        self.wait_s = 0.0

    def start(self, put: wire.Put, payload: list[Bytes], call_id: CallId) -> HandlerResult:
        if call_id in self.opened:
            raise StoreError("A put of this number is still open.")
        sizes, size = wire.unpack_sizes(payload, len(put.types), put.count)
        if self._quota.try_acquire(needed := charge(put, put.count, size), put.rows is not None):
            return self._begin(put, sizes, needed, payload, call_id)
        self._index.check(put)
        return self._wait_and_begin(put, sizes, needed, payload, call_id)

    def commit(self, number: int, call_id: CallId) -> HandlerResult:
        if (pending := self.opened.pop(CallId(call_id.peer, number), None)) is None:
            raise StaleRowsError("The put was aborted, since its client stopped responding. None of it was stored.")
        try:
            self._index.verify(pending)
        except StoreError:
            self._abort(pending)
            raise
        return self._publish(pending, (wire.Publish(pending.block), ()), call_id)

    def revoke(self, peer: bytes, number: int | None) -> None:
        for call_id in [each for each in self.opened if each.peer == peer and number in (None, each.number)]:
            self._abort(self.opened.pop(call_id))

    def release_unused_quota(self) -> None:
        """Call this after anything that may have reduced the index's `held_bytes`."""
        if surplus := self._acquired_bytes - self._index.held_bytes:
            self._acquired_bytes -= surplus
            self._quota.release(surplus)

    async def _wait_and_begin(
        self, put: wire.Put, sizes: Sizes, needed: int, payload: list[Bytes], call_id: CallId
    ) -> None:
        clock = asyncio.get_running_loop().time
        self.waiting, started = self.waiting + 1, clock()
        try:
            await self._quota.acquire(needed, put.rows is not None, put.timeout_s)
        finally:
            self.waiting -= 1
            self.wait_s += clock() - started
        self._begin(put, sizes, needed, payload, call_id)

    def _begin(self, put: wire.Put, sizes: Sizes, needed: int, payload: list[Bytes], call_id: CallId) -> HandlerResult:
        self._acquired_bytes += needed
        try:
            pending = self._index.begin(put, sizes, inline=len(payload) == 2)
        finally:
            self.release_unused_quota()
        if len(payload) == 2:
            return self._publish(pending, (wire.Open(pending.block, pending.rows, put.types), payload), call_id)
        self.opened[call_id] = pending
        commands = {
            unit: (wire.Open(pending.block, part.rows, put.types), [wire.pack_table(part.sizes)])
            for unit, part in pending.parts.items()
        }
        self._units.send(commands, partial(self._reply_with_addresses, pending, call_id))
        return DEFERRED

    def _reply_with_addresses(self, pending: PendingPut, call_id: CallId, responses: dict[int, Response]) -> None:
        if self.opened.get(call_id) is not pending:  # the put has been aborted
            return
        if failure := self._failure(pending, responses):
            self._abort(self.opened.pop(call_id))
        starts = {unit: response.reply.number for unit, response in responses.items()}
        self._reply(call_id, failure or Response(ReplyHeader(units=pending.units, number=pending.block, starts=starts)))

    def _publish(self, pending: PendingPut, command: Command, call_id: CallId) -> HandlerResult:
        self._units.send(dict.fromkeys(pending.parts, command), partial(self._finish, pending, call_id))
        return DEFERRED

    def _finish(self, pending: PendingPut, call_id: CallId, responses: dict[int, Response]) -> None:
        failure = self._failure(pending, responses)
        # Added fields that a live unit has published are kept, as if the dead unit had died just after the put.
        if failure and (pending.put.rows is None or failure.reply.error != "lost"):
            self._abort(pending)
        else:
            self._index.commit(pending)
            self._on_commit(pending.put.step)
            self.release_unused_quota()
        self._reply(call_id, failure or Response(ReplyHeader(rows=pending.rows, units=pending.units)))

    def _failure(self, pending: PendingPut, responses: dict[int, Response]) -> Response | None:
        if dead := self._index.dead.intersection(pending.parts):
            rows = [row for unit in dead for row in pending.parts[unit].rows]
            return Response.failure(LostRowsError(f"{len(rows)} of the rows were lost when a storage unit died.", rows))
        return next((response for response in responses.values() if response.reply.error), None)

    def _abort(self, pending: PendingPut) -> None:
        self._units.send(dict.fromkeys(pending.parts, (wire.Discard(pending.block), ())))
        if pending.put.rows is None:  # some units may have published the new rows already
            fields = list(pending.put.types)
            self._units.drop({unit: wire.Drop(part.rows, fields) for unit, part in pending.parts.items()})
        self._index.abort(pending)
        self.release_unused_quota()
