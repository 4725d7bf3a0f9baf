"""Running a client's operations over its connections, either blocking or on an event loop.

An operation is a generator that does no I/O, so the blocking and async calls share their logic. It yields a list of
requests and is sent their responses, or it yields a long copy to be run. An interrupt or a cancellation is raised
inside it, so that it can tell the store.
"""

import asyncio
import time
from collections.abc import Callable, Generator
from typing import NamedTuple, TypeVar

from tidemill.store.protocol.connection import Connection, StoreRequest
from tidemill.store.protocol.poller import Poller
from tidemill.store.protocol.stream import Loop
from tidemill.store.protocol.wire import DONE, Cancel, Response


class Pipelined(NamedTuple):
    """Requests to send now without waiting. The operation yields them again later for their responses."""

    requests: list[StoreRequest]


Result = TypeVar("Result")
Action = list[StoreRequest] | Pipelined | Callable[[], None]
Operation = Generator[Action, list[Response], Result]
_Connections = dict[str, Connection]
_Sent = dict[int, tuple[Connection, list[Response]]]


class _Transport:
    """One connection to each process of the store, opened on first use and replaced if it has failed.

    An operation keeps the connections that it has used, even failed ones. Otherwise it could wait for a silent host
    several times over.
    """

    loop: Loop

    def __init__(self, token: str) -> None:
        self._token = token
        self._connections: _Connections = {}

    def close(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()

    def _connection(self, request: StoreRequest, used: _Connections) -> Connection | None:
        """None is for a `Cancel` with no connection. What it would undo has ended with the connection, if it began."""
        if request.to in used and not request.reconnects:
            return used[request.to]
        connection = self._connections.get(request.to)
        if isinstance(request.call, Cancel):
            return connection
        if not (connection and connection.is_usable()):
            connection = self._connections[request.to] = Connection(request.to, self._token, self.loop)
        used[request.to] = connection
        return connection


class BlockingTransport(_Transport):
    """Runs one operation at a time, in the calling thread. That is faster than a hop to an event loop's thread."""

    loop: Poller

    def __init__(self, token: str) -> None:
        super().__init__(token)
        self.loop = Poller()

    def run(self, operation: Operation[Result]) -> Result:
        sent: _Sent = {}
        used: _Connections = {}
        try:
            action = next(operation)
            while True:
                try:
                    responses = self._perform(action, sent, used)
                except BaseException as error:
                    action = operation.throw(error)
                else:
                    action = operation.send(responses)
        except StopIteration as finished:
            return finished.value
        finally:
            for number, (connection, _) in sent.items():
                connection.forget(number)
            for connection in self._connections.values():
                if connection.stream.unsent:  # nothing would send the rest, which holds on to the caller's memory
                    connection.close()

    def _perform(self, action: Action, sent: _Sent, used: _Connections) -> list[Response]:
        if callable(action):
            action()
            return []
        for request in action.requests if isinstance(action, Pipelined) else action:
            if request.number not in sent:
                if not (connection := self._connection(request, used)):
                    return [DONE]  # a Cancel is yielded alone
                _, arrived = sent[request.number] = connection, list[Response]()
                connection.send(request, arrived.append)
        if isinstance(action, Pipelined):
            return []
        for request in action:
            self._wait(request, *sent[request.number])
        return [sent.pop(request.number)[1][0] for request in action]

    def _wait(self, request: StoreRequest, connection: Connection, arrived: list[Response]) -> None:
        for wait_s in request.waits_s:
            deadline = time.monotonic() + wait_s
            while (left_s := deadline - time.monotonic()) > 0:
                if arrived and not (connection.stream.unsent and isinstance(request.call, Cancel)):
                    return
                self.loop.run_once(left_s)
        connection.time_out(request)


class AsyncTransport(_Transport):
    """Runs any number of operations at once, on one event loop."""

    loop: asyncio.AbstractEventLoop

    def __init__(self, token: str) -> None:
        super().__init__(token)
        self.loop = asyncio.get_running_loop()

    def move_to_running_loop(self) -> None:
        """Call this once the previous loop is closed. The connections stay open, and so their leases survive."""
        self.loop = asyncio.get_running_loop()
        for connection in self._connections.values():
            connection.attach(self.loop)

    async def run(self, operation: Operation[Result]) -> Result:
        sent: dict[int, asyncio.Future[Response]] = {}
        used: _Connections = {}
        try:
            action = next(operation)
            while True:
                try:
                    responses = await self._perform(action, sent, used)
                except GeneratorExit:
                    raise
                except BaseException as error:
                    action = operation.throw(error)
                else:
                    action = operation.send(responses)
        except StopIteration as finished:
            return finished.value
        finally:
            for response in sent.values():
                response.cancel()

    def call(self, request: StoreRequest, used: _Connections | None = None) -> asyncio.Future[Response]:
        """Sends at once, so the requests to one process arrive in the order of the calls."""
        connection, response = self._connection(request, {} if used is None else used), self.loop.create_future()
        if not connection:
            response.set_result(DONE)
            return response
        timer = self.loop.call_later(request.waits_s[0], lambda: wait_again())

        def wait_again() -> None:
            nonlocal timer
            timer = self.loop.call_later(request.waits_s[1], connection.time_out, request)

        def on_response(arrived: Response) -> None:
            timer.cancel()
            if not response.done():
                response.set_result(arrived)

        def forget(_: object) -> None:
            timer.cancel()
            connection.forget(request.number)

        response.add_done_callback(forget)
        try:
            connection.send(request, on_response)
        except BaseException:
            response.cancel()
            raise
        return response

    def close(self) -> None:
        """May be called from any thread."""
        if self.loop.is_running() and asyncio._get_running_loop() is not self.loop:
            self.loop.call_soon_threadsafe(self.close)
        else:
            super().close()

    async def _perform(
        self, action: Action, sent: dict[int, asyncio.Future[Response]], used: _Connections
    ) -> list[Response]:
        if callable(action):
            copy = self.loop.run_in_executor(None, action)
            try:
                await asyncio.shield(copy)
            except asyncio.CancelledError:
                await asyncio.wait([copy])  # otherwise it could write to memory that the store has reclaimed
                raise
            return []
        for request in action.requests if isinstance(action, Pipelined) else action:
            if request.number not in sent:
                sent[request.number] = self.call(request, used)
        return [] if isinstance(action, Pipelined) else [await sent.pop(request.number) for request in action]
