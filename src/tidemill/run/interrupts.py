"""Stopping a run in good order. A first Ctrl-C or SIGTERM asks it to save and stop; a second doesn't wait.

Inside a Slurm job, SIGUSR1 is Slurm's warning. It is like the first however often it comes.
"""

import asyncio
import queue
import signal
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar, cast

from tidemill.cluster.runtime import own_job
from tidemill.core.process import clock
from tidemill.core.process.waiting import interruptible_get, unless_set

Result = TypeVar("Result")

WARNING = signal.SIGUSR1
OnSignal = Callable[[int], None]
"""Gets each signal's number, inside its handler."""


class Stopped(Exception):
    """The run was asked to stop."""


InCaller = Callable[[Callable[[], Any]], Awaitable[Any]]
"""Calls a function on the thread that has called `run_stoppable`. A signal interrupts it, and raises `Stopped`."""


def run_stoppable(
    work: Callable[[asyncio.Event, InCaller], Coroutine[Any, Any, None]],
    on_stop: Callable[[], None],
    on_signal: OnSignal = lambda _: None,
) -> None:
    """Run `work(stop, in_caller)` to its end. Raises `KeyboardInterrupt` if a signal has ended it early.

    The event loop has a thread of its own, since a notebook's main thread already runs one.
    """
    calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()

    async def in_caller(function: Callable[[], Any]) -> Any:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        calls.put((function, future))
        return await asyncio.wrap_future(future)

    loop, stop = clock.EventLoop(), asyncio.Event()
    task = loop.create_task(work(stop, in_caller))

    async def finish() -> None:
        await task

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(finish())

    def interrupt(number: int) -> None:
        if not stop.is_set():
            stop.set()
            on_stop()
        elif number != WARNING:
            task.cancel()

    def handle(number: int, _: object) -> None:
        on_signal(number)
        with suppress(RuntimeError):  # the loop has just closed
            loop.call_soon_threadsafe(interrupt, number)

    def handle_in_call(number: int, _: object) -> None:
        on_signal(number)
        raise KeyboardInterrupt

    with handling(handle), ThreadPoolExecutor(1, "tidemill") as thread:
        (running := thread.submit(run)).add_done_callback(lambda _: calls.put(None))
        for function, future in iter(lambda: interruptible_get(calls), None):
            try:
                with handling(handle_in_call):
                    result = function()
            except BaseException as error:
                future.set_exception(Stopped() if isinstance(error, KeyboardInterrupt) else error)
            else:
                future.set_result(result)
        try:
            running.result()
        except (Stopped, asyncio.CancelledError) as error:
            if not (stop.is_set() or isinstance(error, Stopped)):  # which no signal has caused
                raise
            raise KeyboardInterrupt from None


async def unless_stopped(work: Awaitable[Result], stop: asyncio.Event) -> Result:
    """The result of `work`. If `stop` is set first, the work is cancelled and `Stopped` is raised."""
    result = await unless_set(work, stop)
    if stop.is_set():
        raise Stopped
    return cast(Result, result)


@contextmanager
def handling(handler: Callable[[int, Any], None]) -> Iterator[None]:
    numbers = [signal.SIGINT, signal.SIGTERM, *([WARNING] if _takes_warning() else [])]
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def _takes_warning() -> bool:
    """Only in a Slurm job, and not if the program that has called us has a handler of its own for that signal."""
    handler = signal.getsignal(WARNING)
    is_ours = callable(handler) and handler == signal.getsignal(signal.SIGINT)  # from an outer `handling`
    return own_job.job_id() is not None and (handler == signal.SIG_DFL or is_ours)
