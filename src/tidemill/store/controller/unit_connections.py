"""A controller's connections to the units. They use callbacks, since a task for each put would slow small puts.

A unit that has failed once counts as permanently dead. `send` never runs a callback before it returns.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from tidemill.store.protocol import wire
from tidemill.store.protocol.connection import Connection, StoreRequest
from tidemill.store.protocol.wire import Bytes, Response

Command = tuple[wire.CallHeader, Sequence[Bytes]]
_OnDone = Callable[[dict[int, Response]], None]


class UnitConnections:
    def __init__(self, endpoints: Sequence[str], token: str, on_death: Callable[[int], None]) -> None:
        self.endpoints = endpoints
        self._loop = asyncio.get_running_loop()
        self._connections = [
            Connection(endpoint, token, self._loop, partial(on_death, unit)) for unit, endpoint in enumerate(endpoints)
        ]

    def send(self, commands: Mapping[int, Command], on_done: _OnDone | None = None) -> None:
        """Send each unit its command, and call `on_done` once all have replied or died."""
        responses: dict[int, Response] = {}

        def collect(unit: int, response: Response) -> None:
            responses[unit] = response
            if on_done and len(responses) == len(commands):
                on_done(responses)

        for unit, command in commands.items():
            if failure := self._connections[unit].failure:
                self._loop.call_soon(collect, unit, failure)
            else:
                self._connections[unit].send(StoreRequest(self.endpoints[unit], *command), partial(collect, unit))
        if on_done and not commands:
            self._loop.call_soon(on_done, responses)

    def drop(self, drops: Mapping[int, wire.Drop], on_done: _OnDone | None = None) -> None:
        """Long lists of rows take several messages. A unit replies in order, so only the last reply is awaited."""
        last: dict[int, Command] = {}
        for unit, drop in drops.items():
            for first in range(0, len(drop.rows), wire.MAX_ROWS):
                if unit in last:
                    self.send({unit: last[unit]})
                last[unit] = wire.Drop(drop.rows[first : first + wire.MAX_ROWS], drop.fields), ()
        self.send(last, on_done)
