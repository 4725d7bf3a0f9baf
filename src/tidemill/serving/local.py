"""Requests to models that are in this process, with no Ray."""

import asyncio
import threading
from collections.abc import Awaitable, Coroutine, Sequence
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

from tidemill.serving.router import Arguments, Requests

Result = TypeVar("Result")


class LocalRequests(Requests):
    def __init__(self, model: Any) -> None:
        self._model, self._is_closed = model, False
        self._in_flight: set[Future[Any]] = set()

    def get(self, method: str, calls: Sequence[Arguments], prefix: bytes = b"") -> list[Any]:
        return self._submit(method, calls).result()

    async def get_async(self, method: str, calls: Sequence[Arguments], prefix: bytes = b"") -> list[Any]:
        return await asyncio.wrap_future(self._submit(method, calls))

    def close(self) -> list[Any]:
        self._is_closed = True
        for request in list(self._in_flight):
            request.cancel()
        return []

    def _submit(self, method: str, calls: Sequence[Arguments]) -> Future[list[Any]]:
        async def call_all() -> list[Any]:
            function = getattr(self._model, method)
            return await asyncio.gather(*(function(*arguments, **options) for arguments, options in calls))

        if self._is_closed:
            raise asyncio.CancelledError
        self._in_flight.add(request := asyncio.run_coroutine_threadsafe(call_all(), _models_loop()))
        request.add_done_callback(self._in_flight.discard)
        return request


def with_the_models(call: Coroutine[Any, Any, Result]) -> Awaitable[Result]:
    """Make any other call of a model's, on the event loop that its requests run on."""
    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call, _models_loop()))


@cache
def _models_loop() -> asyncio.AbstractEventLoop:
    """Not the workflows' own, which a workflow blocks when it waits for `chat`."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="models", daemon=True).start()
    return loop
