"""The base of the store's processes: a server that checks the token, decodes calls and survives bad input.

A call that waits blocks no other. Nothing is kept of a message that is oversized, or whose sender lacks the token.
"""

import asyncio
import errno
import gc
import hmac
import socket
from abc import ABC, abstractmethod
from collections.abc import Awaitable
from functools import partial
from typing import NamedTuple

from tidemill.store.errors import StoreError
from tidemill.store.protocol import wire
from tidemill.store.protocol.address import derive
from tidemill.store.protocol.heartbeats import HeartbeatServer
from tidemill.store.protocol.stream import Reader, Stream, message, open_tcp
from tidemill.store.protocol.wire import MAX_MESSAGE_BYTES, Bytes, Response

HandlerResult = Response | Awaitable[Response | None] | None
DEFERRED = None
"""Returned by a handler that will call `_reply` itself."""

_BIND_ATTEMPTS = 100
_LAST_PORT = 2**16 - 1
_ACCEPT_RETRY_S = 0.1
_TOKEN_TIMEOUT_S = 10.0
# A client whose event loop is blocked just after it has connected is slow to prove the token, and is no stranger.
_SLOW_STREAMS = 256


class CallId(NamedTuple):
    peer: bytes
    number: int


class RpcServer(ABC):
    def __init__(self, token: str, heartbeat_timeout_s: float | None = None) -> None:
        """A peer that answers no heartbeat for `heartbeat_timeout_s` is disconnected."""
        self._token = token
        self._proof = derive(token, "connect").encode()
        self._heartbeat_timeout_s = heartbeat_timeout_s
        self._streams: dict[bytes, Stream] = {}
        self._unproven: dict[Stream, asyncio.TimerHandle] = {}
        self._pending: dict[CallId, asyncio.Future[Response | None]] = {}
        self._is_stopped = False

    async def listen(self, host: str) -> str:
        """Start serving. Returns `host:port`."""
        host = f"[{host}]" if ":" in host else host
        self._loop = asyncio.get_running_loop()
        try:
            listener = self._bind(host)
        except OSError as error:
            raise StoreError(f"The store can't listen on {host}: {error.strerror}.") from None
        self._accepting = asyncio.create_task(self._accept(listener))
        gc.freeze()  # otherwise every collection would scan all that Ray has imported
        return f"{host}:{listener.getsockname()[1]}"

    async def watch(self) -> None:
        """Never returns, so that Ray fails the call when this process dies."""
        await asyncio.Event().wait()

    async def stop(self) -> None:
        """Close every connection, and serve no new one."""
        self._is_stopped = True
        for peer in list(self._streams):
            self._disconnect(peer)

    @abstractmethod
    def _handle(self, call: wire.AnyCall, payload: list[Bytes], call_id: CallId) -> HandlerResult: ...

    def _read_payload(self, stream: Stream, call: wire.AnyCall, sizes: list[int]) -> Reader[list[Bytes]]:
        """It may raise `StoreError`, once it has read all the frames."""
        return stream.read_frames(sizes)

    def _revoke(self, peer: bytes, number: int | None) -> None:
        """Undo one request of a peer, or all of them."""
        call_ids = [each for each in self._pending if each.peer == peer] if number is None else [CallId(peer, number)]
        for call_id in call_ids:
            if call_id in self._pending:
                self._pending[call_id].cancel()

    def _bind(self, host: str) -> socket.socket:
        """Find two free ports in a row, for the streams and for the heartbeats."""
        for _ in range(_BIND_ATTEMPTS):
            with open_tcp(host) as listener:
                listener.bind((host.strip("[]"), 0))
                listener.listen(4096)
                try:
                    if (port := listener.getsockname()[1]) < _LAST_PORT:
                        self._heartbeats = HeartbeatServer(
                            host, port, self._proof, self._heartbeat_timeout_s, self._disconnect
                        )
                        return listener.dup()
                except OSError as error:
                    if error.errno != errno.EADDRINUSE:
                        raise
        raise OSError(errno.EADDRINUSE, "no two ports in a row are free")

    async def _accept(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        while True:
            try:
                connected, _ = await self._loop.sock_accept(listener)
            except OSError:  # such as too many open files, of whose end the system gives no notice
                await asyncio.sleep(_ACCEPT_RETRY_S)
            else:
                self._open_stream(connected)

    def _open_stream(self, connected: socket.socket) -> None:
        stream = Stream(connected, self._serve)
        self._unproven[stream] = self._loop.call_later(_TOKEN_TIMEOUT_S, self._close_if_too_many, stream)
        stream.on_close = lambda: self._unproven.pop(stream).cancel()
        stream.attach(self._loop)

    def _close_if_too_many(self, stream: Stream) -> None:
        if len(self._unproven) > _SLOW_STREAMS:
            stream.close()

    def _serve(self, stream: Stream) -> Reader[None]:
        greeting = bytes((yield from stream.read(len(self._proof) + wire.PEER_BYTES)))
        proof, peer = greeting[: len(self._proof)], greeting[len(self._proof) :]
        if not hmac.compare_digest(proof, self._proof):
            yield from _refuse_all(stream)
        elif not (self._is_stopped or peer in self._streams):
            self._unproven.pop(stream).cancel()
            self._streams[peer], stream.on_close = stream, partial(self._forget, peer)
            self._heartbeats.expect(peer)
            while True:
                yield from self._serve_call(stream, peer)

    def _serve_call(self, stream: Stream, peer: bytes) -> Reader[None]:
        number, header_size, sizes = yield from stream.read_prefix()
        call_id = CallId(peer, number)
        if (size := header_size + sum(sizes)) > MAX_MESSAGE_BYTES:
            error = StoreError(f"A message may have at most {MAX_MESSAGE_BYTES:,} bytes.")
            self._reply(call_id, Response.failure(error))
            yield from stream.skip(size)
            return
        header, unread = (yield from stream.read(header_size)), sum(sizes)
        try:
            call, unread = wire.decode_call(header), 0
            self._dispatch(call, (yield from self._read_payload(stream, call, sizes)), call_id)
        except EOFError:
            raise
        except Exception as error:  # the sender gets the error, and the server carries on
            self._reply(call_id, Response.failure(error))
            yield from stream.skip(unread)

    def _dispatch(self, call: wire.AnyCall, payload: list[Bytes], call_id: CallId) -> None:
        if isinstance(call, wire.Cancel):
            self._revoke(call_id.peer, call.request)
        elif call_id in self._pending:
            raise StoreError("A request of this number is still open.")
        elif isinstance(result := self._handle(call, payload, call_id), Response):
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
        if stream := self._streams.get(call_id.peer):
            stream.send(message(call_id.number, wire.encode(response.reply), response.payload))

    def _disconnect(self, peer: bytes) -> None:
        if stream := self._streams.get(peer):
            stream.close()

    def _forget(self, peer: bytes) -> None:
        del self._streams[peer]
        self._heartbeats.forget(peer)
        self._revoke(peer, None)


def _refuse_all(stream: Stream) -> Reader[None]:
    """Answer each request of a peer without the token, for as long as it reads the answers."""
    refusal = wire.encode(Response.failure(StoreError("The store refuses this token.")).reply)
    while not stream.unsent:
        number, header_size, sizes = yield from stream.read_prefix()
        stream.send(message(number, refusal))
        yield from stream.skip(header_size + sum(sizes))
