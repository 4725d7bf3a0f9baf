"""A TCP port of the driver's, for processes that are not on its Ray. A caller's first line must be the port's token."""

import asyncio
import contextlib
import hmac
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field

from tidemill.core.waiting import cancel

Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]

_TOKEN_S = 10.0
_LONGEST_LINE = 1024
_WAITING_CALLERS = 4096
# A peer whose machine has gone is given up after about two minutes.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 6}


@dataclass(frozen=True)
class Contact:
    host: str
    port: int
    token: str = field(repr=False)

    @staticmethod
    def parse(text: str) -> "Contact":
        host, port, token = text.split()
        return Contact(host, int(port), token)

    def text(self) -> str:
        return f"{self.host} {self.port} {self.token}"

    def call(self, timeout: float) -> socket.socket:
        connection = socket.create_connection((self.host, self.port), timeout)
        _keep_alive(connection)
        connection.sendall(f"{self.token}\n".encode())
        return connection


@contextlib.asynccontextmanager
async def listening(host: str, handle: Handler) -> AsyncIterator[Contact]:
    """Each connection closes when its handler returns, and all of them when the block ends."""
    token, calls = secrets.token_hex(32), set[asyncio.Task[None]]()

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, ValueError):  # the caller has gone, is silent, or sends too long a line
            _keep_alive(writer.get_extra_info("socket"))
            if hmac.compare_digest(await asyncio.wait_for(reader.readline(), _TOKEN_S), f"{token}\n".encode()):
                await handle(reader, writer)
                await writer.drain()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        calls.add(call := asyncio.create_task(serve(reader, writer)))
        call.add_done_callback(calls.discard)
        call.add_done_callback(lambda _: _hang_up(writer))

    server = await asyncio.start_server(accept, host, 0, limit=_LONGEST_LINE, backlog=_WAITING_CALLERS)
    try:
        yield Contact(host, server.sockets[0].getsockname()[1], token)
    finally:
        server.close()
        await cancel(calls)


def _hang_up(writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError):
        writer.write_eof()  # closing alone says nothing while a forked child has the socket too
    writer.close()


def _keep_alive(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
