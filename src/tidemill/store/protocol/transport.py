"""Running a client's operations over its connections, either blocking or on an event loop.

An operation is a generator that does no I/O, so the blocking and async calls share their logic. It yields a list of
requests and is sent their responses, or it yields a long copy to be run. An interrupt or a cancellation is raised
inside it, so that it can tell the store.
"""

import asyncio
import time
from collections.abc import Callable, Generator
from typing import NamedTuple, TypeVar

from tidemill.store.protocol.connection import StoreRequest, ZmqConnection
from tidemill.store.protocol.wire import Response


class Pipelined(NamedTuple):
    """Requests to send now without waiting. The operation yields them again later for their responses."""

    requests: list[StoreRequest]


Result = TypeVar("Result")
Action = list[StoreRequest] | Pipelined | Callable[[], None]
Operation = Generator[Action, list[Response], Result]


class _Transport:
    """One connection to each process of the store, opened on first use and replaced if it has failed."""

    def __init__(self, token: str) -> None:
        self._token = token
        self._connections: dict[str, ZmqConnection] = {}

    def close(self) -> None:
        for endpoint in list(self._connections):
            self._close(endpoint)

    def _connection(self, endpoint: str) -> ZmqConnection:
        if connection := self._connections.get(endpoint):
            if connection.is_usable():
                return connection
            connection.drain()
            self._close(endpoint)
        return self._open(endpoint)

    def _open(self, endpoint: str) -> ZmqConnection:
        connection = self._connections[endpoint] = ZmqConnection(endpoint, self._token)
        return connection

    def _close(self, endpoint: str) -> None:
        self._connections.pop(endpoint).close()


class BlockingTransport(_Transport):
    """Runs one operation at a time, in the calling thread. That is faster than a hop to an event loop's thread."""

    def run(self, operation: Operation[Result]) -> Result:
        sent: dict[int, tuple[ZmqConnection, list[Response]]] = {}
        try:
            action = next(operation)
            while True:
                try:
                    responses = self._perform(action, sent)
                except BaseException as error:
                    action = operation.throw(error)
                else:
                    action = operation.send(responses)
        except StopIteration as finished:
            return finished.value
        finally:
            for number, (connection, _) in sent.items():
                connection.forget(number)

    def _perform(self, action: Action, sent: dict[int, tuple[ZmqConnection, list[Response]]]) -> list[Response]:
        if callable(action):
            action()
            return []
        for request in action.requests if isinstance(action, Pipelined) else action:
            if request.number not in sent:
                connection, arrived = sent[request.number] = self._connection(request.to), list[Response]()
                connection.send(request, arrived.append)
        if isinstance(action, Pipelined):
            return []
        for request in action:
            (connection, arrived), deadline = sent[request.number], time.monotonic() + request.reply_timeout_s
            while not arrived:
                if (left_s := deadline - time.monotonic()) <= 0:
                    connection.time_out(request)
                else:
                    connection.wait(left_s)
        return [sent.pop(request.number)[1][0] for request in action]


class AsyncTransport(_Transport):
    """Runs any number of operations at once, on one event loop."""

    def __init__(self, token: str) -> None:
        super().__init__(token)
        self.loop = asyncio.get_running_loop()

    def move_to_running_loop(self) -> None:
        """Call this once the previous loop is closed. The connections stay open, and so their leases survive."""
        self.loop = asyncio.get_running_loop()
        for connection in self._connections.values():
            connection.add_to_loop(self.loop)

    async def run(self, operation: Operation[Result]) -> Result:
        sent: dict[int, asyncio.Future[Response]] = {}
        try:
            action = next(operation)
            while True:
                try:
                    responses = await self._perform(action, sent)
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

    def call(self, request: StoreRequest) -> asyncio.Future[Response]:
        """Sends at once, so the requests to one process arrive in the order of the calls."""
        connection, response = self._connection(request.to), self.loop.create_future()
        timer = self.loop.call_later(min(request.reply_timeout_s, 1e9), connection.time_out, request)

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
        connection.drain()  # a send can consume the edge-triggered signal of a reply
        return response

    def close(self) -> None:
        """May be called from any thread."""
        if self.loop.is_running() and asyncio._get_running_loop() is not self.loop:
            self.loop.call_soon_threadsafe(self.close)
        else:
            super().close()

    async def _perform(self, action: Action, sent: dict[int, asyncio.Future[Response]]) -> list[Response]:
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
                sent[request.number] = self.call(request)
        return [] if isinstance(action, Pipelined) else [await sent.pop(request.number) for request in action]

    def _open(self, endpoint: str) -> ZmqConnection:
        (connection := super()._open(endpoint)).add_to_loop(self.loop)
        return connection

    def _close(self, endpoint: str) -> None:
        for socket in () if self.loop.is_closed() else self._connections[endpoint].sockets:
            self.loop.remove_reader(socket.fd)
        super()._close(endpoint)
