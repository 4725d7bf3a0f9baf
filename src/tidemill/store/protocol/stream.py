"""Messages on a TCP socket that never blocks. Large values go straight between it and their own memory.

A message is a prefix and then its frames: a header, and up to two of payload. The prefix has four little-endian
integers of 8 bytes: the request's number, and the size of each frame, or -1 for a frame that is absent.
"""

import contextlib
import socket
import struct
import sys
from collections import deque
from collections.abc import Callable, Generator, Sequence
from functools import cache
from itertools import islice
from typing import Protocol, TypeVar

import numpy as np

from tidemill.core.process.keep_alive import keep_alive
from tidemill.store.protocol.wire import Bytes

PREFIX = struct.Struct("<Qqqq")
_PARTS_PER_SEND = 64
_READ_AHEAD_BYTES = 2**16
_MALLOC_BYTES = 31 * 2**20
# A program may have restored SIGPIPE's default, which kills it. On macOS a socket's option prevents that instead.
_MSG_NOSIGNAL, _MACOS_SO_NOSIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0), 0x1022
_SKIPPED = memoryview(bytearray(2**16))

_Argument = TypeVar("_Argument")
_Result = TypeVar("_Result")
Reader = Generator[None, None, _Result]
"""Reads from a stream, and yields to wait until there is more to read. Raises `EOFError` if there never will be."""


class Loop(Protocol):
    """The part of an event loop that a stream uses."""

    def add_reader(self, descriptor: int, callback: Callable[[], object], /) -> object: ...
    def add_writer(self, descriptor: int, callback: Callable[[], object], /) -> object: ...
    def remove_reader(self, descriptor: int, /) -> object: ...
    def remove_writer(self, descriptor: int, /) -> object: ...


def message(number: int, header: Bytes, payload: Sequence[Bytes] = ()) -> list[Bytes]:
    sizes = [*map(len, payload), -1, -1]
    return [PREFIX.pack(number, len(header), sizes[0], sizes[1]), header, *payload]


def open_tcp(host: str) -> socket.socket:
    """An IPv6 host is in brackets. The sockets that this one accepts inherit its options."""
    tcp = socket.socket(socket.AF_INET6 if host.startswith("[") else socket.AF_INET)
    tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    keep_alive(tcp)
    if sys.platform == "darwin":
        tcp.setsockopt(socket.SOL_SOCKET, _MACOS_SO_NOSIGPIPE, True)
    return tcp


@cache
def _keep_freed_pages() -> None:
    """Freeing a block this large raises glibc's mmap threshold, so that the buffers of messages reuse their pages."""
    bytes(_MALLOC_BYTES)


class Stream:
    """It owns the socket. An exception half way through a message, such as Ctrl-C, closes it."""

    def __init__(
        self, connected: socket.socket, read: Callable[["Stream"], Reader[None]], greeting: bytes = b""
    ) -> None:
        """The stream closes when `read` returns. The `greeting` is sent first, once the socket has connected."""
        _keep_freed_pages()
        connected.setblocking(False)
        self.socket = connected
        self.is_closed = False
        self.unsent: deque[Bytes] = deque([greeting] if greeting else [])
        self.on_close: Callable[[], None] = lambda: None
        self._ahead = memoryview(b"")
        self._reader = read(self)

    def attach(self, loop: Loop) -> None:
        """Read and write on this loop from now on."""
        self._loop = loop
        loop.add_reader(self.socket.fileno(), self.receive)
        if self.unsent:
            loop.add_writer(self.socket.fileno(), self._on_writable)

    def send(self, parts: Sequence[Bytes]) -> None:
        """What the socket can't take at once is sent later, from the caller's memory. Only a read reports a failure."""
        if self.is_closed:
            return
        try:
            was_idle = not self.unsent
            self.unsent.extend(parts)
            if was_idle and not self._flush():
                self._loop.add_writer(self.socket.fileno(), self._on_writable)
        except BaseException:
            self.close()
            raise

    def receive(self) -> None:
        try:
            next(self._reader)
        except (StopIteration, EOFError):
            self.close()
        except BaseException:
            self.close()
            raise

    def read_prefix(self) -> Reader[tuple[int, int, list[int]]]:
        """Returns the next message's number, the size of its header and the sizes of its payload's frames."""
        if not self._ahead:
            yield  # also so that a peer that keeps sending holds up no other
            # Small messages then take one system call, even several of them.
            self._ahead = memoryview(_received(self.socket.recv, _READ_AHEAD_BYTES) or b"")
        number, header_size, *sizes = PREFIX.unpack((yield from self.read(PREFIX.size)))
        return number, max(header_size, 0), [size for size in sizes if size >= 0]

    def read(self, size: int) -> Reader[Bytes]:
        if size <= len(self._ahead):
            return self._take(size)
        frame = np.empty(size, np.uint8).data
        yield from self.read_into(size, lambda: frame)
        return frame

    def read_frames(self, sizes: list[int]) -> Reader[list[Bytes]]:
        frames = []
        for size in sizes:
            frames.append((yield from self.read(size)))
        return frames

    def skip(self, size: int) -> Reader[None]:
        return self.read_into(size, lambda: None)

    def read_into(self, size: int, destination: Callable[[], memoryview | None]) -> Reader[None]:
        """`destination` is asked again after each wait, so it can withdraw its memory. With None, bytes are skipped."""
        done = self._read_some(destination(), 0, size)
        while done < size:
            yield
            done += self._read_some(destination(), done, size)

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self.unsent.clear()
            self._loop.remove_reader(self.socket.fileno())
            self._loop.remove_writer(self.socket.fileno())
            self.socket.close()
            self.on_close()

    def _take(self, most: int) -> memoryview:
        taken, self._ahead = self._ahead[:most], self._ahead[most:]
        return taken

    def _read_some(self, memory: memoryview | None, start: int, stop: int) -> int:
        if not self._ahead and start < stop:
            free = _SKIPPED[: stop - start] if memory is None else memory[start:stop]
            return _received(self.socket.recv_into, free) or 0
        taken = self._take(stop - start)
        if memory is not None:
            memory[start : start + len(taken)] = taken
        return len(taken)

    def _on_writable(self) -> None:
        try:
            if self._flush():
                self._loop.remove_writer(self.socket.fileno())
        except BaseException:
            self.close()
            raise

    def _flush(self) -> bool:
        """Returns whether all has been sent."""
        unsent = self.unsent
        try:
            count = self.socket.sendmsg(islice(unsent, _PARTS_PER_SEND), (), _MSG_NOSIGNAL)
        except BlockingIOError:
            return False
        except OSError:
            unsent.clear()
            with contextlib.suppress(OSError):
                self.socket.shutdown(socket.SHUT_RDWR)  # so that the next read fails too
            return True
        while unsent and count >= len(unsent[0]):
            count -= len(unsent.popleft())
        if count:
            unsent[0] = memoryview(unsent[0])[count:]
        return not unsent


def _received(receive: Callable[[_Argument], _Result], argument: _Argument) -> _Result | None:
    """Returns None if nothing has arrived."""
    try:
        if result := receive(argument):
            return result
    except BlockingIOError:
        return None
    except OSError:
        pass
    raise EOFError
