"""Retrying an HTTP server that is not available, with exponential backoff and jitter."""

import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

import tenacity

from tidemill.core.errors import RunError

Result = TypeVar("Result")

_FIRST_WAIT_S, _LONGEST_RETRY_AFTER_S = 0.5, 60


class ServerUnavailable(RunError):
    """The server can't be reached, or has said that it can't serve for now."""

    retry_after_s: float | None = None
    """From its `Retry-After` header."""


async def retry(
    call: Callable[[], Awaitable[Result]],
    attempts: int | None = None,
    max_wait_s: float = 1,
    on: type[Exception] = ServerUnavailable,
) -> Result:
    """The result of the first call that doesn't raise `on`. With no `attempts`, it never gives up."""
    backoff = tenacity.wait_exponential(_FIRST_WAIT_S, max_wait_s)

    def wait(state: tenacity.RetryCallState) -> float:
        asked = getattr(state.outcome and state.outcome.exception(), "retry_after_s", None)
        return (backoff(state) if asked is None else min(asked, _LONGEST_RETRY_AFTER_S)) * random.uniform(1, 1.5)

    async def attempt() -> Result:  # tenacity awaits only a coroutine function
        return await call()

    stop = tenacity.stop_after_attempt(attempts) if attempts else tenacity.stop_never
    condition = tenacity.retry_if_exception_type(on)
    return await tenacity.AsyncRetrying(retry=condition, stop=stop, wait=wait, reraise=True)(attempt)
