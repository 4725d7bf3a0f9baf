"""Liveness: beside each stream runs a ZeroMQ connection, to the next port, which carries nothing but heartbeats.

ZeroMQ's own thread answers them, so a busy process counts as alive even while it holds the GIL, and one that is stopped
or cut off does not. A client subscribes to its stream's greeting: the token's proof, then the stream's id. An XPUB
socket reports that, and the subscription's end when the connection is lost, so the server learns which stream to close.

ZeroMQ's timers run on while a process is suspended, and may expire as it resumes. So a client that has been suspended
connects again, and the server waits for that.
"""

import asyncio
import contextlib
import hmac
import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import zmq

from tidemill.core.process import clock, keep_alive
from tidemill.store.protocol.wire import PEER_BYTES

# With these, a death is noticed within 10 s even if no TCP connection is closed.
_INTERVAL_MS, _TIMEOUT_MS = 1000, 7000
_DISCONNECT_EVENTS = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED | zmq.EVENT_CONNECT_RETRIED
_MAX_FRAME_BYTES = 64  # a subscription to a greeting takes 58


@cache
def _context(pid: int) -> "zmq.Context[Any]":
    """One context per process, since a forked child can't use its parent's."""
    context: zmq.Context[Any] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, min(context.get(zmq.SOCKET_LIMIT), 2**15))
    return context


def open_socket(kind: int, endpoint: str) -> Any:
    socket = _context(os.getpid()).socket(kind)
    socket.linger, socket.ipv6 = 0, endpoint.startswith("[")
    return socket


def _is_readable(socket: Any) -> bool:
    """The check also re-arms the socket's descriptor, which is edge-triggered."""
    return bool(socket.get(zmq.EVENTS) & zmq.POLLIN)


class HeartbeatClient:
    def __init__(self, host: str, stream_port: int, proof: bytes, peer: bytes, *, is_waking: bool = False) -> None:
        """With `is_waking`, the server may still be suspended, and gets longer for its first answer."""
        self._arguments, self._suspended_s = (host, stream_port, proof, peer), clock.suspended_s()
        self._socket = socket = open_socket(zmq.SUB, host)
        socket.heartbeat_ivl, socket.reconnect_ivl = _INTERVAL_MS, -1
        socket.heartbeat_timeout = _TIMEOUT_MS
        socket.connect_timeout = socket.handshake_ivl = _TIMEOUT_MS + int(1000 * clock.WAKING_S * is_waking)
        socket.subscribe(proof + peer)
        socket.monitor(address := f"inproc://monitor-{os.urandom(16).hex()}", _DISCONNECT_EVENTS)
        self._monitor = open_socket(zmq.PAIR, address)
        self._monitor.connect(address)
        self.descriptor: int = self._monitor.fd
        """Becomes readable when `has_failed` may have changed."""
        _is_readable(self._monitor)
        with contextlib.suppress(zmq.ZMQError):  # the stream fails on such an address too
            socket.connect(f"tcp://{host}:{stream_port + 1}")

    def has_failed(self) -> bool:
        return _is_readable(self._monitor)

    def second_chance(self) -> "HeartbeatClient | None":
        """After a failure, a new client, if this process has just resumed and this one is from before that."""
        is_excused = clock.has_just_resumed() and clock.suspended_s() > self._suspended_s
        return HeartbeatClient(*self._arguments, is_waking=True) if is_excused else None

    def close(self) -> None:
        self._socket.monitor(None, 0)  # an event that nobody receives would block ZeroMQ's I/O thread
        self._socket.close()
        self._monitor.close()


class HeartbeatServer:
    def __init__(
        self, host: str, stream_port: int, proof: bytes, timeout_s: float | None, on_loss: Callable[[bytes], None]
    ) -> None:
        """A peer is lost once it answers no heartbeat for `timeout_s`. Raises `OSError` if the port is taken."""
        self._proof = proof
        self._timeout_s = timeout_s
        self._on_loss = on_loss
        self._alive: dict[bytes, float] = {}  # since when
        self._expected: dict[bytes, clock.Timer] = {}
        self._loop = asyncio.get_running_loop()
        self._socket = socket = open_socket(zmq.XPUB, host)
        socket.maxmsgsize, socket.backlog = _MAX_FRAME_BYTES, 4096
        # Without a timeout, nothing else would end the connection of a peer whose host has vanished.
        socket.tcp_keepalive, socket.tcp_keepalive_cnt = 1, keep_alive.PROBES
        socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl = keep_alive.IDLE_S, keep_alive.INTERVAL_S
        if timeout_s:
            socket.heartbeat_ivl, socket.heartbeat_timeout = int(1000 * min(timeout_s / 4, 5)), int(1000 * timeout_s)
        try:
            socket.bind(f"tcp://{host}:{stream_port + 1}")
        except zmq.ZMQError as error:
            socket.close()
            raise OSError(error.errno, error.strerror) from None
        self._loop.add_reader(socket.fd, self._receive)
        self._receive()

    def expect(self, peer: bytes) -> None:
        """A peer whose heartbeats never begin is lost too. It may have been stopped between its two connects."""
        if self._timeout_s and peer not in self._alive:
            wait_s = max(self._timeout_s, _TIMEOUT_MS / 1000)
            self._expected[peer] = clock.Timer(wait_s, partial(self._stop_expecting, peer))

    def forget(self, peer: bytes) -> None:
        self._alive.pop(peer, None)
        if timer := self._expected.pop(peer, None):
            timer.cancel()

    def _stop_expecting(self, peer: bytes) -> None:
        self._receive()
        if self._expected.pop(peer, None):
            self._on_loss(peer)

    def _receive(self) -> None:
        while _is_readable(self._socket):
            event = self._socket.recv()
            has_begun, proof, peer = event[:1] == b"\1", event[1:-PEER_BYTES], event[-PEER_BYTES:]
            if not hmac.compare_digest(proof, self._proof):
                continue
            if has_begun:
                self.forget(peer)
                self._alive[peer] = clock.now()
            elif peer in self._alive:
                # Heartbeats that end before our timeout could have were ended by the peer, which may come back.
                age_s = clock.now() - self._alive.pop(peer)
                if self._timeout_s and age_s >= self._timeout_s and not clock.has_just_resumed():
                    self._on_loss(peer)
                else:
                    self.expect(peer)
