"""A controller's connections to the units. They use callbacks, since a task for each put would slow small puts.

A unit that has failed once counts as permanently dead. `send` never runs a callback before it returns.
"""

import asyncio
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from tidemill.store.protocol import wire
from tidemill.store.protocol.connection import StoreRequest, ZmqConnection, decode_response
from tidemill.store.protocol.unix_stream import UnixStream, stream_name
from tidemill.store.protocol.wire import Bytes, Response

Command = tuple[wire.CallHeader, Sequence[Bytes]]
_OnDone = Callable[[dict[int, Response]], None]


class _UnitConnection:
    """Commands go over the Unix stream if there is one. Either way, ZeroMQ's heartbeats detect the unit's death."""

    def __init__(self, endpoint: str, token: str, on_death: Callable[[], None]) -> None:
        self._endpoint = endpoint
        self._token = token.encode()
        self._on_death = on_death
        self._loop = asyncio.get_running_loop()
        self._stream: UnixStream | None = None
        self._pending: deque[Callable[[Response], None]] = deque()
        self._connection = ZmqConnection(endpoint, token)
        self._connection.add_to_loop(self._loop)
        self.send((wire.Watch(), ()), self._fail)

    async def open_stream(self, name: str) -> None:
        protocol = UnixStream(
            lambda _, frames: self._pending.popleft()(decode_response(frames[1:])), lambda _: self._connection.fail()
        )
        _, self._stream = await self._loop.create_unix_connection(lambda: protocol, name)

    def send(self, command: Command, on_response: Callable[[Response], None]) -> None:
        if self._stream:
            self._pending.append(on_response)  # a unit answers in order
            self._stream.send([self._token, b"", wire.encode(command[0]), *command[1]])
        else:
            self._connection.send(StoreRequest(self._endpoint, *command), on_response)
            self._loop.call_soon(self._connection.drain)  # a send can consume the edge-triggered signal of a reply

    def _fail(self, failure: Response) -> None:
        if self._stream:
            self._stream.close()
            self._stream = None
        self._on_death()
        while self._pending:
            self._pending.popleft()(failure)


class UnitConnections:
    def __init__(self, endpoints: Sequence[str], token: str, on_death: Callable[[int], None]) -> None:
        self.endpoints = endpoints
        self._token = token
        self._on_death = on_death
        self._connections = [
            _UnitConnection(endpoint, token, partial(on_death, unit)) for unit, endpoint in enumerate(endpoints)
        ]

    async def open_streams(self, units: Iterable[int]) -> None:
        """Open a Unix stream to each of these units, which must be on this host."""
        for unit in units if sys.platform == "linux" else ():
            await self._connections[unit].open_stream(stream_name(self._token, unit))

    def send(self, commands: Mapping[int, Command], on_done: _OnDone | None = None) -> None:
        """Send each unit its command, and call `on_done` once all have replied or died."""
        responses: dict[int, Response] = {}

        def collect(unit: int, response: Response) -> None:
            responses[unit] = response
            if response.reply.error == "unavailable":
                self._on_death(unit)
            if on_done and len(responses) == len(commands):
                on_done(responses)

        for unit, command in commands.items():
            self._connections[unit].send(command, partial(collect, unit))
        if on_done and not commands:
            asyncio.get_running_loop().call_soon(on_done, responses)

    def drop(self, drops: Mapping[int, wire.Drop], on_done: _OnDone | None = None) -> None:
        """Long lists of rows take several messages. A unit replies in order, so only the last reply is awaited."""
        last: dict[int, Command] = {}
        for unit, drop in drops.items():
            for first in range(0, len(drop.rows), wire.MAX_ROWS):
                if unit in last:
                    self.send({unit: last[unit]})
                last[unit] = wire.Drop(drop.rows[first : first + wire.MAX_ROWS], drop.fields), ()
        self.send(last, on_done)
