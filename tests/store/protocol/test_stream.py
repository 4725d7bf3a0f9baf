import signal
import socket
from contextlib import contextmanager
from itertools import cycle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidemill.store.protocol.poller import Poller
from tidemill.store.protocol.stream import Stream, message, open_tcp


class Trickling(socket.socket):
    """Moves only a few bytes in each call, and none when the limit is 0."""

    limits = cycle([2**20])

    def _limit(self):
        if not (limit := next(self.limits)):
            raise BlockingIOError
        return limit

    def sendmsg(self, parts, _, flags):
        return self.send(b"".join(parts)[: self._limit()], flags)

    def recv(self, size):
        return super().recv(min(size, self._limit()))

    def recv_into(self, memory):
        return super().recv_into(memory[: self._limit()])


@contextmanager
def connected(read):
    """Yields a sending stream, one that receives with `read`, and their loop."""
    loop, ends = Poller(), [Trickling(fileno=end.detach()) for end in socket.socketpair()]
    sender, receiver = Stream(ends[0], lambda stream: stream.read(1)), Stream(ends[1], read)
    sender.attach(loop)
    receiver.attach(loop)
    try:
        yield sender, receiver, loop
    finally:
        sender.close()
        receiver.close()


MESSAGES = st.tuples(st.integers(0, 2**64 - 1), st.binary(), st.lists(st.binary(), max_size=2))


@given(st.lists(MESSAGES, min_size=1, max_size=30), st.lists(st.integers(0, 200)))
def test_messages_arrive_whole_and_in_order_however_their_bytes_are_split(messages, limits):
    arrived = []

    def read(stream):
        for _ in messages:
            number, header_size, sizes = yield from stream.read_prefix()
            arrived.append((number, (yield from stream.read(header_size)), (yield from stream.read_frames(sizes))))

    with connected(read) as (sender, receiver, loop):
        sender.socket.limits, receiver.socket.limits = cycle([*limits, 7]), cycle([5, *limits])
        for each in messages:
            sender.send(message(*each))
        while not receiver.is_closed:
            loop.run_once(30)
    assert arrived == messages


def test_memory_that_is_withdrawn_gets_no_more_bytes_and_the_stream_keeps_its_place():
    memory, after = bytearray(4), []
    destinations = [memoryview(memory)]

    def read(stream):
        yield from stream.read_into(4, lambda: destinations[-1])
        after.append((yield from stream.read(2)))

    with connected(read) as (sender, receiver, _):
        sender.send([b"ab"])
        receiver.receive()
        destinations.append(None)
        sender.send([b"cdef"])
        receiver.receive()
    assert (memory, after) == (b"ab\0\0", [b"ef"])


def test_ctrl_c_half_way_through_a_message_closes_the_stream():
    def interrupted():
        yield 3
        raise KeyboardInterrupt

    with connected(lambda stream: stream.read_prefix()) as (sender, receiver, loop):
        sender.socket.limits = interrupted()
        sender.send(message(1, b"header"))
        with pytest.raises(KeyboardInterrupt):
            loop.run_once(30)
        while not receiver.is_closed:
            loop.run_once(30)
        assert sender.is_closed


def test_sending_on_a_broken_stream_raises_no_sigpipe():
    signals = []
    previous = signal.signal(signal.SIGPIPE, lambda *_: signals.append("SIGPIPE"))
    try:
        with socket.create_server(("127.0.0.1", 0)) as listener, open_tcp("127.0.0.1") as tcp:
            tcp.connect(listener.getsockname())
            tcp.shutdown(socket.SHUT_WR)
            stream, loop = Stream(tcp, lambda stream: stream.read(1)), Poller()
            stream.attach(loop)
            stream.send([b"x"])
            while not stream.is_closed:
                loop.run_once(30)
    finally:
        signal.signal(signal.SIGPIPE, previous)
    assert not signals
