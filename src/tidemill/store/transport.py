"""Carrying a client's exchanges over ZeroMQ, by blocking or on an event loop.

Each request has a number that its reply repeats, so a reply that comes too late is dropped, never mistaken.
"""

import asyncio
import time
from itertools import count
from typing import Any

import zmq
import zmq.asyncio

from tidemill.store import wire
from tidemill.store.exchanges import CONTROLLER, Exchange, Request, Response, Result
from tidemill.store.wire import StoreError

_ANSWER_TIMEOUT_S = 60.0


class _Sockets:
    def __init__(self, address: str, context: "zmq.Context[Any]") -> None:
        self._token, endpoints = wire.parse_address(address)
        self._numbers = count()
        self._sockets: dict[int, Any] = {}
        for to, endpoint in enumerate(endpoints, start=CONTROLLER):
            self._sockets[to] = socket = context.socket(zmq.DEALER)
            socket.linger = socket.sndhwm = 0
            socket.connect(endpoint)

    def close(self) -> None:
        for socket in self._sockets.values():
            socket.close()

    def _send(self, request: Request) -> bytes:
        # With no high-water mark a send never blocks, on either kind of socket.
        number = str(next(self._numbers)).encode()
        frames = [self._token, number, wire.encode(request.call), *request.payload]
        self._sockets[request.to].send_multipart(frames, copy=False)
        return number


class BlockingTransport(_Sockets):
    """For one thread."""

    def __init__(self, address: str) -> None:
        super().__init__(address, zmq.Context.instance())

    def run(self, exchange: Exchange[Result]) -> Result:
        try:
            requests = next(exchange)
            while True:
                numbers = [self._send(request) for request in requests]
                try:
                    responses = list(map(self._receive, requests, numbers))
                except StoreError as error:
                    requests = exchange.throw(error)
                else:
                    requests = exchange.send(responses)
        except StopIteration as finished:
            return finished.value

    def _receive(self, request: Request, number: bytes) -> Response:
        socket, deadline = self._sockets[request.to], time.monotonic() + _patience_s(request)
        while socket.poll(1000 * max(0.0, deadline - time.monotonic())):
            answered, *frames = socket.recv_multipart()
            if answered == number:
                return _response(frames)
        raise _silence(request)


class AsyncTransport(_Sockets):
    """For one event loop, and any number of calls at once."""

    def __init__(self, address: str) -> None:
        super().__init__(address, zmq.asyncio.Context.instance())
        self._awaited: dict[bytes, asyncio.Future[list[bytes]]] = {}
        self._readers = [asyncio.create_task(self._read(socket)) for socket in self._sockets.values()]

    async def run(self, exchange: Exchange[Result]) -> Result:
        try:
            requests = next(exchange)
            while True:
                try:
                    responses = await asyncio.gather(*map(self._call, requests))
                except StoreError as error:
                    requests = exchange.throw(error)
                else:
                    requests = exchange.send(responses)
        except StopIteration as finished:
            return finished.value

    async def _call(self, request: Request) -> Response:
        number = self._send(request)
        self._awaited[number] = asyncio.get_running_loop().create_future()
        try:
            frames = await asyncio.wait_for(self._awaited[number], _patience_s(request))
        except TimeoutError:
            raise _silence(request) from None
        finally:
            del self._awaited[number]
        return _response(frames)

    async def _read(self, socket: Any) -> None:
        while not socket.closed:  # closing it also cancels the wait
            number, *frames = await socket.recv_multipart()
            if (future := self._awaited.get(number)) and not future.done():
                future.set_result(frames)


def _patience_s(request: Request) -> float:
    return _ANSWER_TIMEOUT_S + (request.call.timeout_s if isinstance(request.call, wire.Lease) else 0)


def _response(frames: list[bytes]) -> Response:
    reply = wire.decode_reply(frames[0])
    reply.check()
    return reply, frames[1:]


def _silence(request: Request) -> StoreError:
    who = "controller" if request.to == CONTROLLER else f"unit {request.to}"
    return StoreError(f"The store's {who} did not answer within {_patience_s(request):g} s.")
