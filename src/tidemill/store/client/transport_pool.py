"""A client's transports: one for each concurrent blocking call, and one for each event loop.

A lease lasts as long as the connection that it came through, so no transport is closed before the client is.
"""

import asyncio
import contextlib
import os
import threading
import weakref
from pathlib import Path

import psutil

from tidemill.store.protocol.address import Address
from tidemill.store.protocol.transport import AsyncTransport, BlockingTransport, Operation, Result


class TransportPool:
    def __init__(self, address: Address) -> None:
        self._token = address.token
        self.controllers = address.controllers
        _pools.add(self)
        self._reset()

    def run(self, operation: Operation[Result]) -> Result:
        self._reset_after_fork()
        try:
            transport = self._idle.pop()
        except IndexError:
            transport = BlockingTransport(self._token)
        try:
            return transport.run(operation)
        finally:
            self._idle.append(transport)

    async def run_async(self, operation: Operation[Result]) -> Result:
        self._reset_after_fork()
        loop = asyncio.get_running_loop()
        if (transport := self._by_loop.get(loop)) is None:
            with self._lock:
                if closed := next((each for each in self._by_loop if each.is_closed()), None):
                    (transport := self._by_loop.pop(closed)).move_to_running_loop()
                self._by_loop[loop] = transport = transport or AsyncTransport(self._token)
        return await transport.run(operation)

    def close(self) -> None:
        self._reset_after_fork()
        while self._idle:
            self._idle.pop().close()
        while self._by_loop:
            self._by_loop.popitem()[1].close()

    def _reset_after_fork(self) -> None:
        if self._pid != os.getpid():  # a forked child may neither use its parent's sockets nor close them
            self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._idle: list[BlockingTransport] = []
        self._by_loop: dict[asyncio.AbstractEventLoop, AsyncTransport] = {}


def _close_inherited_connections() -> None:
    """A forked child's copies would keep the parent's connections, and so its leases, alive after the parent ends."""
    if controllers := {endpoint.replace("[", "").replace("]", "") for pool in _pools for endpoint in pool.controllers}:
        with contextlib.suppress(psutil.Error, OSError), Path(os.devnull).open() as devnull:
            for connection in psutil.Process().net_connections("tcp"):
                if ":".join(map(str, connection.raddr)) in controllers:
                    os.dup2(devnull.fileno(), connection.fd, inheritable=False)


_pools: weakref.WeakSet[TransportPool] = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_inherited_connections)
