"""A client's transports: one for each concurrent blocking call, and one for each event loop.

A lease lasts as long as the connection that it came through, so no transport is closed before the client is.
"""

import asyncio
import os
import threading

from tidemill.store.protocol.transport import AsyncTransport, BlockingTransport, Operation, Result


class TransportPool:
    def __init__(self, token: str) -> None:
        self._token = token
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
        if self._pid != os.getpid():  # a forked child may neither use its parent's connections nor end them
            self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._idle: list[BlockingTransport] = []
        self._by_loop: dict[asyncio.AbstractEventLoop, AsyncTransport] = {}
