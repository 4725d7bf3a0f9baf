"""The store's capacity as a quota of bytes. A single controller holds it locally, and several share a server."""

import asyncio

from tidemill.store.controller.backpressure import AdmissionQueue
from tidemill.store.errors import StoreError
from tidemill.store.protocol import wire
from tidemill.store.protocol.connection import StoreRequest
from tidemill.store.protocol.rpc_server import CallId, HandlerResult, RpcServer
from tidemill.store.protocol.transport import AsyncTransport
from tidemill.store.protocol.wire import DONE, Bytes, Response


class LocalQuota:
    def __init__(self, capacity_bytes: int) -> None:
        self._queue: AdmissionQueue[asyncio.Future[None]] = AdmissionQueue(capacity_bytes)

    def try_acquire(self, size: int, is_addition: bool) -> bool:
        return self._queue.try_acquire(size, is_addition)

    async def acquire(self, size: int, is_addition: bool, timeout_s: float) -> None:
        queue, admission = self._queue, asyncio.get_running_loop().create_future()
        if queue.acquire_or_enqueue(admission, size, is_addition):
            return
        try:
            await asyncio.wait([admission], timeout=min(timeout_s, 1e9))
            if not admission.done():
                raise TimeoutError(
                    f"After {timeout_s:g} s the store still has no room for {size:,} more bytes: it holds "
                    f"{queue.held:,} of at most {queue.capacity_bytes:,}. Clear rows sooner, or raise capacity_bytes."
                )
        except BaseException:
            _admit(queue.release(size) if admission.done() else queue.withdraw(admission))
            raise

    def release(self, size: int) -> None:
        _admit(self._queue.release(size))


def _admit(admissions: list[asyncio.Future[None]]) -> None:
    for admission in admissions:
        admission.set_result(None)


class RemoteQuota:
    def __init__(self, endpoint: str, token: str) -> None:
        self._transport = AsyncTransport(token)
        self._endpoint = endpoint

    def try_acquire(self, size: int, is_addition: bool) -> bool:
        return False

    async def acquire(self, size: int, is_addition: bool, timeout_s: float) -> None:
        request = StoreRequest(self._endpoint, wire.Take(timeout_s, size, is_addition))
        response = self._transport.call(request)
        try:
            (await asyncio.shield(response)).checked()
        except asyncio.CancelledError:
            # The bytes may already have been granted, and only the reply can tell.
            response.add_done_callback(lambda _: None if response.result().reply.error else self.release(size))
            self._transport.call(StoreRequest(self._endpoint, wire.Cancel(request.number)))
            raise

    def release(self, size: int) -> None:
        self._transport.call(StoreRequest(self._endpoint, wire.GiveBack(size)))


class QuotaServer(RpcServer):
    """The actor that holds the quota when a store has several controllers."""

    def __init__(self, token: str, capacity_bytes: int) -> None:
        super().__init__(token)
        self._quota = LocalQuota(capacity_bytes)

    def _handle(self, call: wire.AnyCall, payload: list[Bytes], call_id: CallId) -> HandlerResult:
        match call:
            case wire.Take():
                return self._acquire(call)
            case wire.GiveBack():
                self._quota.release(call.size)
                return DONE
        raise StoreError(f"The quota server takes no {type(call).__name__} call.")

    async def _acquire(self, call: wire.Take) -> Response:
        await self._quota.acquire(call.size, call.is_addition, call.timeout_s)
        return DONE
