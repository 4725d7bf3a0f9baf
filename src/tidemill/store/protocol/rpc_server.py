"""The base of the store's processes: a ROUTER socket that checks the token, decodes calls and survives bad input.

A call that waits blocks no other. Heartbeats are ZeroMQ's own, so a busy peer counts as alive even while it holds the
GIL, and one that is stopped or cut off does not.
"""

import asyncio
import gc
import hmac
from abc import ABC, abstractmethod
from collections.abc import Awaitable
from functools import partial
from typing import NamedTuple

import zmq

from tidemill.store.errors import StoreError
from tidemill.store.protocol import sockets, wire
from tidemill.store.protocol.wire import MAX_MESSAGE_BYTES, Bytes, Response

HandlerResult = Response | Awaitable[Response | None] | None
DEFERRED = None
"""Returned by a handler that will call `_reply` itself."""

# A frame above this isn't even received: its sender is disconnected.
_MAX_FRAME_BYTES = 4 * MAX_MESSAGE_BYTES
_MESSAGES_PER_CALLBACK = 64
# ZeroMQ reports a disconnect without naming the peer, and shortly before a send to that peer would fail.
# So after each disconnect, peers are probed with an empty frame at these intervals.
_PROBE_DELAYS_S = (0.01, 0.3, 3.0)


class CallId(NamedTuple):
    peer: bytes
    number: int


class RpcServer(ABC):
    def __init__(self, token: str, heartbeat_timeout_s: float | None = None) -> None:
        """A peer that answers no heartbeat for `heartbeat_timeout_s` is disconnected."""
        self._token = token.encode()
        self._heartbeat_timeout_s = heartbeat_timeout_s
        self._pending: dict[CallId, asyncio.Future[Response | None]] = {}
        self._probe: asyncio.TimerHandle | None = None
        self._probe_delays: list[float] = []
        self._dropping: set[bytes] = set()
        self._is_receiving = False

    async def listen(self, host: str) -> str:
        """Start serving. Returns `host:port`."""
        host = f"[{host}]" if ":" in host else host
        self._loop = asyncio.get_running_loop()
        self._socket = socket = sockets.open_socket(zmq.ROUTER, host)
        socket.maxmsgsize, socket.router_mandatory, socket.backlog = _MAX_FRAME_BYTES, True, 4096
        if self._heartbeat_timeout_s:
            socket.heartbeat_ivl = int(1000 * min(self._heartbeat_timeout_s / 4, 5))
            socket.heartbeat_timeout = int(1000 * self._heartbeat_timeout_s)
        self._monitor = sockets.monitor(socket, zmq.EVENT_DISCONNECTED)
        try:
            socket.bind(f"tcp://{host}:*")
        except zmq.ZMQError as error:
            raise StoreError(f"The store can't listen on {host}: {error.strerror}.") from None
        for each, callback in ((socket, self._receive), (self._monitor, self._on_disconnects)):
            self._loop.add_reader(each.fd, callback)
            callback()
        gc.freeze()  # otherwise every collection would scan all that Ray has imported
        return f"{host}:{socket.last_endpoint.decode().rpartition(':')[2]}"

    async def watch(self) -> None:
        """Never returns, so that Ray fails the call when this process dies."""
        await asyncio.Event().wait()

    @abstractmethod
    def _handle(self, call: wire.AnyCall, payload: list[Bytes], call_id: CallId) -> HandlerResult: ...

    def _peers_with_state(self) -> set[bytes]:
        """The peers that hold something to be revoked when they disconnect."""
        return set()

    def _revoke(self, peer: bytes, number: int | None) -> None:
        """Undo one request of a peer, or all of them."""
        call_ids = [each for each in self._pending if each.peer == peer] if number is None else [CallId(peer, number)]
        for call_id in call_ids:
            if call_id in self._pending:
                self._pending[call_id].cancel()

    def _receive(self) -> None:
        if self._is_receiving or self._socket.closed:
            return
        self._is_receiving = True
        try:
            for _ in range(_MESSAGES_PER_CALLBACK):
                if not sockets.is_readable(self._socket):
                    return
                self._dispatch(sockets.receive(self._socket))
            self._loop.call_soon(self._receive)
        finally:
            self._is_receiving = False

    def _process(self, call_id: CallId, frames: list[Bytes]) -> HandlerResult:
        token, _, header, *payload = frames + [b""] * (3 - len(frames))
        try:
            if not hmac.compare_digest(token, self._token):
                raise StoreError("The store refuses this token.")
            if sum(map(len, frames)) > MAX_MESSAGE_BYTES:
                raise StoreError(f"A message may have at most {MAX_MESSAGE_BYTES:,} bytes.")
            if isinstance(call := wire.decode_call(header), wire.Cancel):
                self._revoke(call_id.peer, call.request)
                return None
            if call_id in self._pending:
                raise StoreError("A request of this number is still open.")
            return self._handle(call, payload, call_id)
        except Exception as error:  # the sender gets the error, and the server carries on
            return Response.failure(error)

    def _dispatch(self, frames: list[Bytes]) -> None:
        call_id = CallId(bytes(frames[0]), int.from_bytes(frames[2][:8], "little") if len(frames) > 2 else 0)
        result = self._process(call_id, frames[1:])
        if isinstance(result, Response):
            self._reply(call_id, result)
        elif result is not DEFERRED:
            self._pending[call_id] = asyncio.ensure_future(result)
            self._pending[call_id].add_done_callback(partial(self._reply_when_done, call_id))

    def _reply_when_done(self, call_id: CallId, result: asyncio.Future[Response | None]) -> None:
        del self._pending[call_id]
        error = StoreError("The call has been cancelled.") if result.cancelled() else result.exception()
        if response := Response.failure(error) if error else result.result():
            self._reply(call_id, response)

    def _reply(self, call_id: CallId, response: Response) -> None:
        self._send(call_id.peer, [call_id.number.to_bytes(8, "little"), wire.encode(response.reply), *response.payload])

    def _send(self, peer: bytes, frames: list[Bytes]) -> None:
        try:
            sockets.send(self._socket, [peer, *frames])
        except zmq.ZMQError:
            if peer not in self._dropping:  # drop it once, however many replies to it fail
                self._dropping.add(peer)
                self._loop.call_soon(self._drop_peer, peer)
        if not self._is_receiving:
            self._loop.call_soon(self._receive)  # a send can consume the edge-triggered signal of a new message

    def _drop_peer(self, peer: bytes) -> None:
        self._dropping.remove(peer)
        self._revoke(peer, None)

    def _on_disconnects(self) -> None:
        while sockets.is_readable(self._monitor):
            sockets.receive(self._monitor)
            is_soon = len(self._probe_delays) == len(_PROBE_DELAYS_S) - 1
            if not is_soon:
                self._probe_delays = list(_PROBE_DELAYS_S)
                self._probe_later()

    def _probe_later(self) -> None:
        if self._probe:
            self._probe.cancel()
        if self._probe_delays:
            self._probe = self._loop.call_later(self._probe_delays.pop(0), self._probe_peers)

    def _probe_peers(self) -> None:
        for peer in self._peers_with_state() | {call_id.peer for call_id in self._pending}:
            self._send(peer, [b""])
        self._probe_later()
