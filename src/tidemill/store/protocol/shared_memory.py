"""Shared memory: how a client on a unit's host maps the unit's memory.

The descriptor is passed over an abstract Unix socket, which only Linux has and which leaves no file behind. Its name is
derived from the token. Each side proves that it has the token, and neither sends it.
"""

import contextlib
import hmac
import mmap
import os
import socket
import sys
import threading
import weakref

import numpy as np

from tidemill.store.protocol.address import derive
from tidemill.store.protocol.wire import Buffer

_PAGE = mmap.PAGESIZE
_TIMEOUT_S = 1.0


class SharedFile:
    """A file that only grows, mapped whole. It owns the descriptor."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        self._map()

    def view(self, stop: int) -> Buffer:
        """A view of the whole file, remapped if the current mapping is shorter than `stop`."""
        return self._view if stop <= len(self._view) else self._map()

    def release(self, start: int, stop: int) -> None:
        """Return the whole pages in this range to the operating system. They then read as zeros."""
        start, stop = -(-start // _PAGE) * _PAGE, stop // _PAGE * _PAGE
        if start < stop and sys.platform == "linux":
            self._mapping.madvise(mmap.MADV_REMOVE, start, stop - start)

    def _map(self) -> Buffer:
        # An earlier mapping lives on for as long as a view of it does.
        self._mapping = mmap.mmap(self.descriptor, 0)
        self._view = view = np.frombuffer(self._mapping, np.uint8)
        return view


def _secrets(token: str, unit: int) -> list[bytes]:
    """The socket's name, the client's proof and the unit's."""
    name, *proofs = (derive(token, f"{purpose} {unit}").encode() for purpose in ("socket", "client", "unit"))
    return [b"\0tidemill-store-" + name, *proofs]


def serve_descriptor(file: SharedFile, token: str, unit: int) -> None:
    """Pass the file's descriptor to each client that proves it has the token, until this process ends."""
    if sys.platform != "linux":
        return
    name, theirs, ours = _secrets(token, unit)
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(name)
    listener.listen(socket.SOMAXCONN)

    def serve() -> None:
        while True:
            with contextlib.suppress(OSError), listener.accept()[0] as connection:
                connection.settimeout(_TIMEOUT_S)
                if hmac.compare_digest(connection.recv(len(theirs)), theirs):
                    socket.send_fds(connection, [ours], [file.descriptor])

    threading.Thread(target=serve, name="share", daemon=True).start()


class MappedUnits:
    """A client's mappings of the memory of the units on its host. Thread-safe."""

    def __init__(self, token: str, *, enabled: bool) -> None:
        self._token = token
        self._enabled = enabled and sys.platform == "linux"
        self._files: dict[int, SharedFile | None] = {}

    def may_share(self, unit: int) -> bool:
        return self._enabled and self._files.get(unit, True) is not None

    def file(self, unit: int) -> SharedFile | None:
        if self._enabled and unit not in self._files:
            try:
                self._files[unit] = self._attach(unit)
            except TimeoutError:
                return None  # the next call tries again
            except OSError:
                self._files[unit] = None
        return self._files.get(unit)

    def forget(self, unit: int | None = None) -> None:
        """Unmap one unit's memory, or that of all units."""
        for each in list(self._files) if unit is None else [unit]:
            self._files.pop(each, None)

    def _attach(self, unit: int) -> SharedFile | None:
        name, ours, theirs = _secrets(self._token, unit)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.settimeout(_TIMEOUT_S)
            connection.connect(name)
            connection.send(ours, socket.MSG_NOSIGNAL)
            proof, descriptors, _, _ = socket.recv_fds(connection, len(theirs), 1)
        for descriptor in descriptors:
            if hmac.compare_digest(proof, theirs):
                os.set_inheritable(descriptor, False)
                return SharedFile(descriptor)
            os.close(descriptor)
        return None
