"""The calling side of a connection to one process of the store.

Every request gets one response: its reply, or a failure once the process has died or stopped. A reply repeats its
request's number, so a late one is dropped and never mistaken for another. A failed connection is not used again.
"""

import contextlib
import os
import select
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count

from tidemill.store.protocol import wire
from tidemill.store.protocol.address import derive
from tidemill.store.protocol.heartbeats import HeartbeatClient
from tidemill.store.protocol.stream import Loop, Reader, Stream, message, open_tcp
from tidemill.store.protocol.wire import Bytes, ReplyHeader, Response

_REPLY_TIMEOUT_S = 120.0


@dataclass(slots=True)
class StoreRequest:
    to: str
    call: wire.CallHeader
    payload: Sequence[Bytes] = ()
    into: memoryview | None = None
    """If the reply's payload is one frame of this size, it is received here, and the response has none."""
    reconnects: bool = False
    """Whether to open a new connection if the one that this operation has been using has failed."""
    number: int = field(default_factory=count(1).__next__)

    @property
    def reply_timeout_s(self) -> float:
        """How long to wait for the reply of a process that still answers heartbeats."""
        return _REPLY_TIMEOUT_S + (self.call.timeout_s if isinstance(self.call, wire.Waiting) else 0)

    @property
    def waits_s(self) -> tuple[float, float]:
        """That time in two parts. The second starts when the caller runs again, for no bytes move while it doesn't."""
        return min(self.reply_timeout_s - _REPLY_TIMEOUT_S / 2, 1e9), _REPLY_TIMEOUT_S / 2


class Connection:
    def __init__(self, endpoint: str, token: str, loop: Loop, on_failure: Callable[[], None] = lambda: None) -> None:
        self._endpoint = endpoint
        self._on_failure = on_failure
        self._pending: dict[int, tuple[memoryview | None, Callable[[Response], None]]] = {}
        self.failure: Response | None = None
        (host, _, port), peer = endpoint.rpartition(":"), os.urandom(wire.PEER_BYTES)
        tcp, proof = open_tcp(host), derive(token, "connect").encode()
        self.stream = Stream(tcp, self._read_replies, proof + peer)
        self.stream.on_close = self.fail
        _streams.add(self.stream)
        with contextlib.suppress(OSError, OverflowError):  # the first read reports it
            tcp.connect((host.strip("[]"), int(port)))
        self._heartbeats = HeartbeatClient(host, int(port), proof, peer)
        self._events = select.poll()
        for descriptor in (tcp.fileno(), self._heartbeats.descriptor):
            self._events.register(descriptor, select.POLLIN)
        self.attach(loop)

    def attach(self, loop: Loop) -> None:
        """Handle responses on this loop as they arrive."""
        if not self.failure:
            self._loop = loop
            self.stream.attach(loop)
            loop.add_reader(self._heartbeats.descriptor, self._check_heartbeats)

    def send(self, request: StoreRequest, on_response: Callable[[Response], None]) -> None:
        """The loop calls `on_response` later, unless the connection has already failed or the call has no reply."""
        parts = message(request.number, wire.encode(request.call), request.payload)
        if self.failure or isinstance(request.call, wire.Cancel):
            on_response(self.failure or wire.DONE)
        else:
            self._pending[request.number] = request.into, on_response
        self.stream.send(parts)

    def forget(self, number: int) -> None:
        self._pending.pop(number, None)

    def is_usable(self) -> bool:
        """Also notices a failure that the loop has not come to yet."""
        for descriptor, _ in () if self.failure else self._events.poll(0):
            if descriptor == self._heartbeats.descriptor:
                self._check_heartbeats()
            else:
                self.stream.receive()
        return not self.failure

    def fail(self, why: str = "has died, or can't be reached") -> None:
        if self.failure:
            return
        self.failure = Response(ReplyHeader("unavailable", f"The store's process at {self._endpoint} {why}."))
        self.stream.close()
        self._loop.remove_reader(self._heartbeats.descriptor)
        self._heartbeats.close()
        self._on_failure()
        while self._pending:
            self._pending.popitem()[1][1](self.failure)

    def time_out(self, request: StoreRequest) -> None:
        self.fail(f"did not answer within {request.reply_timeout_s:g} s")

    def close(self) -> None:
        self.fail("is no longer connected: this client has been closed")

    def _check_heartbeats(self) -> None:
        if self.failure or not self._heartbeats.has_failed():
            return
        if not (renewed := self._heartbeats.second_chance()):
            self.fail()
            return
        self._loop.remove_reader(self._heartbeats.descriptor)
        self._events.unregister(self._heartbeats.descriptor)
        self._heartbeats.close()
        self._heartbeats = renewed
        self._events.register(renewed.descriptor, select.POLLIN)
        self._loop.add_reader(renewed.descriptor, self._check_heartbeats)

    def _read_replies(self, stream: Stream) -> Reader[None]:
        while True:
            yield from self._read_reply(stream)

    def _read_reply(self, stream: Stream) -> Reader[None]:
        def destination() -> memoryview | None:
            return self._pending[number][0] if number in self._pending else None

        number, header_size, sizes = yield from stream.read_prefix()
        if header_size + sum(sizes) > wire.MAX_REPLY_BYTES:
            raise EOFError  # something other than a store listens there
        header, payload = (yield from stream.read(header_size)), []
        if destination() and sizes == [len(destination() or b"")]:
            yield from stream.read_into(sizes[0], destination)
        else:
            payload = yield from stream.read_frames(sizes)
        if number in self._pending:
            self._pending.pop(number)[1](_response(header, payload))


def _response(header: Bytes, payload: list[Bytes]) -> Response:
    try:
        return Response(wire.decode_reply(header), payload)
    except ValueError as error:
        return Response(ReplyHeader("refused", f"The reply is not one of a store of this release: {error}"))


def _close_inherited_sockets() -> None:
    """A forked child's copies would keep the parent's connections, and so its leases, alive after the parent ends."""
    for stream in _streams:
        stream.socket.close()


_streams: weakref.WeakSet[Stream] = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_inherited_sockets)
