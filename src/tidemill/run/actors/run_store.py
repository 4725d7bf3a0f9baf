"""A run's store. If any of its processes dies or freezes, all of it is replaced: its rows can be made again."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import TypeVar

from tidemill.core.errors import RunError, first_line
from tidemill.core.process.restarts import RestartBudget
from tidemill.core.process.waiting import cancel, unless_raised
from tidemill.serving.actor_errors import DEATHS
from tidemill.store.client import Client, connect
from tidemill.store.config import StoreConfig
from tidemill.store.errors import UnavailableError
from tidemill.store.server import LONGEST_LEASE_S, Server, serve, until_broken

Result = TypeVar("Result")


class RunStore:
    address = ""
    client: Client | None = None

    def __init__(self, config: StoreConfig, on_start: Callable[[str], None], warn: Callable[[str], None]) -> None:
        """`on_start` gets the address of each new store."""
        self._config, self._on_start, self._warn = config, on_start, warn
        self._budget = RestartBudget()
        self._stack = ExitStack()
        self._opening: asyncio.Task[None] | None = None
        self._watch: asyncio.Task[None] | None = None

    def open(self) -> None:
        """Start the store in the background, unless it has been started."""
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

    async def probe(self, address: str) -> bool:
        """Whether the store at that address is sound. If it is not, it counts as broken from now on."""
        try:
            with connect(address) as client:  # with new connections, as a runner's would be
                await client._probe_async()
        except UnavailableError as error:
            if address == self.address and not self._lost.done():
                self._lost.set_result(str(error))
            return False
        return True

    async def retry_if_lost(
        self, step: int, work: Callable[[], Awaitable[None]], abandon: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """Do the work on a step's rows. If the store breaks, `abandon` what else uses it, and retry on a new one."""
        while True:
            try:
                return await work()
            except UnavailableError as error:
                if self._budget.record_failure(step):
                    raise RunError(f"The store keeps dying at step {step}. {error}") from None
                self._warn(f"{error} The store is being replaced, and its rows are made again.")
            if abandon:
                await abandon()
            await self.close()

    async def close(self) -> None:
        if self._opening:
            await asyncio.wait([self._opening])  # its thread can't be cancelled
        await cancel(filter(None, [self._opening, self._watch]))
        self._opening = self._watch = self.client = None
        await asyncio.to_thread(self._stack.pop_all().close)

    async def _open(self) -> None:
        def start() -> Server:
            # A client that is silent is a suspended one, or one that the watchdog will kill.
            server = serve(
                units=self._config.units, capacity_bytes=self._config.capacity_bytes, lease_s=LONGEST_LEASE_S
            )
            return self._stack.enter_context(server)

        try:
            server = await asyncio.to_thread(start)
        except DEATHS as error:
            raise UnavailableError(f"A process of the store has died. Ray says: {first_line(error)}") from None
        self.address, self.client = server.address, self._stack.enter_context(connect(server.address))
        self._lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._watch = asyncio.create_task(self._until_broken(server))
        self._on_start(self.address)

    async def _until_broken(self, server: Server) -> None:
        raise UnavailableError(await unless_raised(self._lost, until_broken(server)))
