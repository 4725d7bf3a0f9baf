"""A TCP server in the driver, for processes outside its Ray cluster. A client's first line must be the token."""

import asyncio
import contextlib
import hmac
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

from tidemill.core.process.keep_alive import keep_alive
from tidemill.core.process.waiting import cancel

Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]

_TOKEN_TIMEOUT_S = 10.0
_MAX_LINE_BYTES = 1024
_BACKLOG = 4096


@dataclass(frozen=True)
class DriverAddress:
    host: str
    port: int
    token: str = field(repr=False)

    @staticmethod
    def parse(text: str) -> "DriverAddress":
        host, port, token = text.split()
        return DriverAddress(host, int(port), token)

    def text(self) -> str:
        return f"{self.host} {self.port} {self.token}"

    def call(self, timeout: float) -> socket.socket:
        connection = socket.create_connection((self.host, self.port), timeout)
        keep_alive(connection)
        connection.sendall(f"{self.token}\n".encode())
        return connection


@contextlib.asynccontextmanager
async def listening(host: str, handle: Handler) -> AsyncIterator[DriverAddress]:
    """Each connection closes when its handler returns, and all of them when the context exits."""
    token, tasks = secrets.token_hex(32), set[asyncio.Task[None]]()

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, ValueError):  # the client has gone, is silent, or sends too long a line
            keep_alive(writer.get_extra_info("socket"))
            if hmac.compare_digest(await asyncio.wait_for(reader.readline(), _TOKEN_TIMEOUT_S), f"{token}\n".encode()):
                await handle(reader, writer)
                await writer.drain()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        tasks.add(task := asyncio.create_task(serve(reader, writer)))
        task.add_done_callback(tasks.discard)
        task.add_done_callback(lambda _: _close(writer))

    server = await asyncio.start_server(accept, host, 0, limit=_MAX_LINE_BYTES, backlog=_BACKLOG)
    try:
        yield DriverAddress(host, server.sockets[0].getsockname()[1], token)
    finally:
        server.close()
        await cancel(tasks)


@contextlib.contextmanager
def listening_on_thread(host: str, handle: Handler) -> Iterator[DriverAddress]:
    """`listening`, for a caller with no event loop."""
    address, closing = Future[DriverAddress](), Future[None]()

    async def serve() -> None:
        async with listening(host, handle) as found:
            address.set_result(found)
            await asyncio.wrap_future(closing)

    with ThreadPoolExecutor(1, "port") as thread:
        try:
            serving: Future[Any] = thread.submit(asyncio.run, serve())
            if serving in wait([address, serving], return_when=FIRST_COMPLETED).done:
                serving.result()
            yield address.result()
        finally:
            closing.set_result(None)


def _close(writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError):
        writer.write_eof()  # close() alone sends no EOF while a forked child has the socket too
    writer.close()
