"""Opening ZeroMQ sockets, and sending and receiving on them without blocking."""

import os
from collections.abc import Sequence
from functools import cache
from typing import Any

import zmq

from tidemill.store.protocol.wire import Bytes

Socket = Any

# Plain ints and pyzmq's backend class: its enums and wrappers take longer than sending a frame.
_LAST, _MORE, _READABLE, _EVENTS = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE), int(zmq.POLLIN), zmq.EVENTS
_MALLOC_BYTES = 31 * 2**20
_RAW: Any = zmq.backend.Socket


@cache
def _context(pid: int) -> "zmq.Context[Any]":
    """One context per process, since a forked child can't use its parent's."""
    # Freeing a block this large raises glibc's mmap threshold, so that ZeroMQ's message buffers reuse their pages.
    bytes(_MALLOC_BYTES)
    context: zmq.Context[Any] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, min(context.get(zmq.SOCKET_LIMIT), 2**15))
    return context


def open_socket(kind: int, endpoint: str) -> Socket:
    socket = _context(os.getpid()).socket(kind)
    # With a high-water mark, a ROUTER would drop replies, and a full queue would hold up heartbeats.
    socket.linger = socket.sndhwm = socket.rcvhwm = 0
    socket.ipv6 = endpoint.startswith("[")
    return socket


def monitor(socket: Socket, events: int) -> Socket:
    """Returns a socket that receives these `events` of `socket`."""
    address = f"inproc://monitor-{os.urandom(8).hex()}"
    socket.monitor(address, events)
    events_socket = open_socket(zmq.PAIR, address)
    events_socket.connect(address)
    return events_socket


def is_readable(socket: Socket) -> bool:
    """The check also re-arms the socket's descriptor, which is edge-triggered."""
    return bool(_RAW.get(socket, _EVENTS) & _READABLE)


def send(socket: Socket, frames: Sequence[Bytes]) -> None:
    """Never blocks. A large frame is not copied."""
    for position, frame in enumerate(frames, start=1 - len(frames)):
        _RAW.send(socket, frame, _MORE if position else _LAST, len(frame) < zmq.COPY_THRESHOLD)


def receive(socket: Socket) -> list[Bytes]:
    """Receive a message that has already arrived. A large frame is not copied."""
    frames: list[Bytes] = []
    while True:
        frame = _RAW.recv(socket, _LAST, False)
        frames.append(frame.bytes if len(frame) < zmq.COPY_THRESHOLD else frame.buffer)
        if not frame.more:
            return frames
