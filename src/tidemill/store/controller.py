"""The store's controller: the index behind a socket. A consumer that waits is woken by the commit that it needs."""

import asyncio

from tidemill.store import wire
from tidemill.store.endpoint import Endpoint
from tidemill.store.index import Index
from tidemill.store.meta import BatchMeta
from tidemill.store.wire import Bytes, Reply, StoreError


class Controller(Endpoint):
    def __init__(self, token: str, capacity_bytes: int, units: int) -> None:
        super().__init__(token, capacity_bytes)
        self._index = Index(units, capacity_bytes)
        self._committed = asyncio.Event()

    async def handle(self, call: wire.AnyCall, payload: list[bytes]) -> tuple[Reply, list[Bytes]]:
        meta = BatchMeta()
        match call:
            case wire.Reserve(step=int(step), rows=None):
                meta = self._index.reserve(step, call.fields, call.sizes)
            case wire.Reserve(step=None, rows=list(rows)):
                meta = self._index.reserve_more(rows, call.fields, call.sizes)
            case wire.Commit():
                self._index.commit(call.rows, call.fields)
                self._committed.set()
                self._committed = asyncio.Event()
            case wire.Lease():
                meta = await self._lease(call)
            case wire.Acknowledge():
                self._index.acknowledge(call.rows, call.task_name)
            case wire.Clear():
                meta = self._index.clear(call.step, call.rows)
            case _:
                raise StoreError(f"The controller takes no such {type(call).__name__} call.")
        return Reply(meta), []

    async def _lease(self, call: wire.Lease) -> BatchMeta:
        wish = (call.step, call.fields, call.count, call.task_name)
        try:
            async with asyncio.timeout(call.timeout_s):
                while (meta := self._index.lease(*wish)) is None:
                    await self._committed.wait()
        except TimeoutError:
            raise TimeoutError(self._index.shortfall(*wish)) from None
        return meta
