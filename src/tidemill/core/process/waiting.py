"""Combinators for asyncio (races, cancellation and blocking work), and waits that Ctrl-C can end."""

import asyncio
import contextlib
import queue
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar, cast

Result = TypeVar("Result")

SIGNAL_CHECK_S = 0.1
"""The longest that a caller's thread may block. Python runs signal handlers only on the main thread, which is not woken
by a signal that another thread takes, or that comes just before it blocks."""


def interruptible_get(items: queue.SimpleQueue[Result]) -> Result:
    while True:
        with contextlib.suppress(queue.Empty):
            return items.get(timeout=SIGNAL_CHECK_S)


def interruptible_result(future: Future[Result]) -> Result:
    done: queue.SimpleQueue[object] = queue.SimpleQueue()
    future.add_done_callback(done.put)
    interruptible_get(done)
    return future.result()


async def until_set(event: asyncio.Event, timeout: float) -> None:
    """Wait for the event, or until the time is up. The event is cleared for the next call."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await event.wait()
    event.clear()


async def unless_set(work: Awaitable[Result], event: asyncio.Event) -> Result | None:
    """The result of `work`. If `event` is set before it has one, the work is cancelled and this is None."""
    working, waiting = asyncio.ensure_future(work), asyncio.ensure_future(event.wait())
    try:
        await asyncio.wait([working, waiting], return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel([working, waiting])
    return None if _was_cancelled(working) and event.is_set() else working.result()


async def unless_raised(work: Awaitable[Result], *watchers: Awaitable[object]) -> Result:
    """The result of `work`. If a watcher raises before it has one, the work is cancelled and that is raised."""
    working, *watching = tasks = [asyncio.ensure_future(each) for each in (work, *watchers)]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel(tasks)
    for task in watching if _was_cancelled(working) else ():
        if not _was_cancelled(task):
            task.result()
    return cast(Result, working.result())


async def cancel(tasks: Iterable[asyncio.Future[Any]]) -> None:
    """Cancel the tasks, and wait until they have ended."""
    for task in (tasks := list(tasks)):
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def shielded(work: Awaitable[Result]) -> asyncio.Future[Result]:
    """As `asyncio.shield`, but the error of work that nobody waits for any more is not logged."""
    running = asyncio.ensure_future(work)
    running.add_done_callback(_was_cancelled)
    return asyncio.shield(running)


async def in_thread(function: Callable[..., Result], *arguments: Any) -> Result:
    """As `asyncio.to_thread`, but a cancellation waits for the function, so that no clean-up overlaps with it."""
    running = asyncio.ensure_future(asyncio.to_thread(function, *arguments))
    try:
        return await asyncio.shield(running)
    finally:
        if not running.done():
            await asyncio.gather(asyncio.shield(running), return_exceptions=True)


def _was_cancelled(done: asyncio.Future[Any]) -> bool:
    """The future of `asyncio.gather` never counts as cancelled: it has that error instead."""
    return done.cancelled() or isinstance(done.exception(), asyncio.CancelledError)
