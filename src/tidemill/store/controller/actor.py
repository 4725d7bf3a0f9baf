"""The `Controller` actor, which serves the index. It alone tells the units what to hold for its steps.

A unit gets its commands in the order in which the index changed, and `clear` returns only once the units have dropped
the rows. Clients take no part in that, so one that dies at any point leaves nothing half done.
"""

from tidemill.store.controller.consumers import WaitingConsumers
from tidemill.store.controller.index import Index
from tidemill.store.controller.puts import PutCoordinator
from tidemill.store.controller.quota import LocalQuota, RemoteQuota
from tidemill.store.controller.unit_connections import UnitConnections
from tidemill.store.errors import StoreError
from tidemill.store.protocol import wire
from tidemill.store.protocol.rpc_server import DEFERRED, CallId, HandlerResult, RpcServer
from tidemill.store.protocol.wire import DONE, Bytes, ReplyHeader, Response
from tidemill.store.stats import Stats, UnitStats


class Controller(RpcServer):
    def __init__(self, token: str, number: int, controllers: int, capacity_bytes: int, lease_s: float) -> None:
        super().__init__(token, heartbeat_timeout_s=lease_s)
        self._number, self._controllers, self._capacity_bytes = number, controllers, capacity_bytes

    async def join(self, units: list[str], quota_server: str | None) -> None:
        """Connect to the units and the quota server. Call it after `listen`, and before any client connects."""
        quota = RemoteQuota(quota_server, self._token) if quota_server else LocalQuota(self._capacity_bytes)
        self._index = Index(len(units), self._capacity_bytes // len(units), self._number, self._controllers)
        self._consumers = WaitingConsumers(self._index, self._reply)
        self._units = UnitConnections(units, self._token, self._on_unit_death)
        self._puts = PutCoordinator(self._index, self._units, quota, self._reply, self._consumers.wake)

    def _handle(self, call: wire.AnyCall, payload: list[Bytes], call_id: CallId) -> HandlerResult:
        match call:
            case wire.Put():
                return self._puts.start(call, payload, call_id)
            case wire.Commit():
                return self._puts.commit(call.put, call_id)
            case wire.Lease():
                return self._consumers.lease(call, call_id)
            case wire.Claim():
                return Response(self._index.claim(call, call_id))
            case wire.Settle():
                self._index.settle(call)
                if not call.finished:
                    self._consumers.wake(call.step)
                return DONE
            case wire.Clear():
                self._units.drop(self._index.clear(call.step, call.rows), lambda _: self._reply(call_id, DONE))
                self._puts.release_unused_quota()
                return DEFERRED
            case wire.ListLost():
                step = self._index.steps.get(call.step)
                return Response(ReplyHeader(rows=sorted(step.table.lost) if step else []))
            case wire.GetStats():
                return Response(ReplyHeader(stats=self._stats()))
        raise StoreError(f"A controller takes no {type(call).__name__} call.")

    def _revoke(self, peer: bytes, number: int | None) -> None:
        super()._revoke(peer, number)
        self._puts.revoke(peer, number)
        redelivered = self._index.redelivered
        self._index.revoke(peer, number)
        if self._index.redelivered > redelivered:
            self._consumers.wake()

    def _on_unit_death(self, unit: int) -> None:
        if unit not in self._index.dead:
            self._index.lose_unit(unit)
            self._puts.release_unused_quota()
            self._consumers.wake()

    def _stats(self) -> Stats:
        index = self._index
        return Stats(
            capacity_bytes=self._capacity_bytes,
            bytes=index.held_bytes,
            rows=sum(index.unit_rows),
            leased_rows=index.leased_rows(),
            lost_rows=sum(len(step.table.lost) for step in index.steps.values()),
            redelivered_rows=index.redelivered,
            waiting_puts=self._puts.waiting,
            waiting_consumers=len(self._consumers),
            put_wait_s=self._puts.wait_s,
            consumer_wait_s=self._consumers.wait_s,
            units=[
                UnitStats(endpoint, unit not in index.dead, index.unit_rows[unit], index.unit_bytes[unit])
                for unit, endpoint in enumerate(self._units.endpoints)
            ],
        )
