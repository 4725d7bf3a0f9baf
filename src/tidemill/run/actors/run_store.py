"""A run's store. If any of its processes dies, all of it is replaced: it holds only rows that can be made again."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import TypeVar

from tidemill.core.errors import first_line
from tidemill.core.waiting import cancel, unless_raised
from tidemill.serving.requests import DEATHS
from tidemill.store.client import Client, connect
from tidemill.store.config import StoreConfig
from tidemill.store.errors import UnavailableError
from tidemill.store.server import Server, serve, until_broken

Result = TypeVar("Result")


class RunStore:
    address = ""
    client: Client | None = None

    def __init__(self, config: StoreConfig, announce: Callable[[str], None]) -> None:
        self._config, self._announce = config, announce
        self._stack = ExitStack()
        self._opening: asyncio.Task[None] | None = None
        self._watch: asyncio.Task[None] | None = None

    def open(self) -> None:
        """Begin to start it, unless that has been done."""
        self._opening = self._opening or asyncio.create_task(self._open())

    async def use(self, work: Callable[[Client], Awaitable[Result]]) -> Result:
        """Raises `UnavailableError` as soon as the store has broken. After `close`, the next use starts a new one."""
        self.open()
        assert self._opening
        await asyncio.shield(self._opening)
        assert self.client and self._watch
        if self._watch.done():
            self._watch.result()
        return await unless_raised(work(self.client), asyncio.shield(self._watch))

    async def close(self) -> None:
        if self._opening:
            await asyncio.wait([self._opening])  # its thread can't be cancelled
        await cancel(filter(None, [self._opening, self._watch]))
        self._opening = self._watch = self.client = None
        await asyncio.to_thread(self._stack.pop_all().close)

    async def _open(self) -> None:
        def start() -> Server:
            return self._stack.enter_context(
                serve(units=self._config.units, capacity_bytes=self._config.capacity_bytes)
            )

        try:
            server = await asyncio.to_thread(start)
        except DEATHS as error:
            raise UnavailableError(f"A process of the store has died. Ray says: {first_line(error)}") from None
        self.address, self.client = server.address, self._stack.enter_context(connect(server.address))
        self._watch = asyncio.create_task(until_broken(server))
        self._announce(self.address)
