"""The calling side of a ZeroMQ connection to one process of the store.

Every request gets one response: its reply, or a failure once the process has died or stopped. A reply repeats its
request's number, so a late one is dropped and never mistaken for another. A failed connection is not used again.
"""

import asyncio
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count

import zmq

from tidemill.store.protocol import sockets, wire
from tidemill.store.protocol.wire import Bytes, ReplyHeader, Response

# With these, a death is noticed within 10 s even if no TCP connection is closed.
_HEARTBEAT_MS, _HEARTBEAT_TIMEOUT_MS = 1000, 7000
_REPLY_TIMEOUT_S = 120.0
_DISCONNECT_EVENTS = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED | zmq.EVENT_CONNECT_RETRIED


@dataclass(slots=True)
class StoreRequest:
    to: str
    call: wire.CallHeader
    payload: Sequence[Bytes] = ()
    number: int = field(default_factory=count(1).__next__)

    @property
    def reply_timeout_s(self) -> float:
        """How long to wait for the reply of a process that still answers heartbeats."""
        return _REPLY_TIMEOUT_S + (self.call.timeout_s if isinstance(self.call, wire.Waiting) else 0)


class ZmqConnection:
    def __init__(self, endpoint: str, token: str) -> None:
        self._endpoint = endpoint
        self._token = token.encode()
        self._pending: dict[bytes, Callable[[Response], None]] = {}
        self.has_failed = False
        socket = sockets.open_socket(zmq.DEALER, endpoint)
        socket.heartbeat_ivl = _HEARTBEAT_MS
        socket.heartbeat_timeout = socket.connect_timeout = socket.handshake_ivl = _HEARTBEAT_TIMEOUT_MS
        socket.reconnect_ivl = -1
        self.sockets = (socket, sockets.monitor(socket, _DISCONNECT_EVENTS))
        self._polled = [(each, int(zmq.POLLIN)) for each in self.sockets]
        try:
            socket.connect(f"tcp://{endpoint}")
        except zmq.ZMQError:
            self.has_failed = True

    def send(self, request: StoreRequest, on_response: Callable[[Response], None]) -> None:
        """A later `drain` or `wait` calls `on_response`."""
        number, header = request.number.to_bytes(8, "little"), wire.encode(request.call)
        if isinstance(request.call, wire.Cancel):
            on_response(wire.DONE)
        else:
            self._pending[number] = on_response
        try:
            if not self.has_failed:
                sockets.send(self.sockets[0], [self._token, number, header, *request.payload])
        except zmq.ZMQError:
            self.has_failed = True
        except BaseException:  # Ctrl-C between two frames would leave half a message for the next one to join
            self.has_failed = True
            raise

    def forget(self, number: int) -> None:
        self._pending.pop(number.to_bytes(8, "little"), None)

    def drain(self) -> None:
        """Handle all the responses that have arrived."""
        socket = self.sockets[0]
        while not socket.closed and sockets.is_readable(socket):
            self._receive()
        if not self.is_usable():
            self.fail()

    def wait(self, timeout_s: float) -> None:
        """Block until a response arrives or the connection fails, and handle that."""
        ready = [] if self.has_failed else zmq.zmq_poll(self._polled, math.ceil(1000 * min(timeout_s, 3600)))
        if ready and ready[0][0] is self.sockets[0]:
            self._receive()
        else:
            self.drain()

    def add_to_loop(self, loop: asyncio.AbstractEventLoop) -> None:
        """Handle responses on this event loop as they arrive."""
        for socket in self.sockets:
            loop.add_reader(socket.fd, self.drain)

    def is_usable(self) -> bool:
        return not (self.has_failed or sockets.is_readable(self.sockets[1]))

    def _receive(self) -> None:
        number, *frames = sockets.receive(self.sockets[0])
        if on_response := self._pending.pop(bytes(number), None):
            on_response(decode_response(frames))

    def fail(self, why: str = "has died, or can't be reached") -> None:
        self.has_failed = True
        response = Response(ReplyHeader("unavailable", f"The store's process at {self._endpoint} {why}."))
        while self._pending:
            self._pending.popitem()[1](response)

    def time_out(self, request: StoreRequest) -> None:
        self.fail(f"did not answer within {request.reply_timeout_s:g} s")

    def close(self) -> None:
        self.fail("is no longer connected: this client has been closed")
        socket, monitor = self.sockets
        if not socket.closed:
            socket.monitor(None, 0)  # an event that nobody receives would block ZeroMQ's I/O thread
            socket.close()
            monitor.close()


def decode_response(frames: Sequence[Bytes]) -> Response:
    try:
        return Response(wire.decode_reply(frames[0]), frames[1:])
    except (IndexError, ValueError) as error:
        return Response(ReplyHeader("refused", f"The reply is not one of a store of this release: {error}"))
