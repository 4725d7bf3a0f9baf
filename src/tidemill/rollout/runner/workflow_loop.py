"""The event loop on which a runner's workflows run. It has a thread of its own, so it can be examined while blocked."""

import asyncio
import contextlib
import contextvars
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tidemill.core.process import clock
from tidemill.core.user_code import user_stack

_ATTEMPT = contextvars.ContextVar[int | None]("attempt", default=None)
_JOBS = contextvars.ContextVar[set[Future[Any]]]("jobs")
_PING_S = 0.2
# asyncio's own bound is a few more than the cores, which would leave most of a runner's attempts queueing for one.
_THREADS = 4096


class _TrackingExecutor(ThreadPoolExecutor):
    """Records each job under the attempt that submits it."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        jobs = _JOBS.get(set())
        jobs.add(job := super().submit(function, *arguments, **options))
        job.add_done_callback(jobs.discard)
        return job


async def threads_finished() -> None:
    """Wait for what the calling attempt has handed to `asyncio.to_thread`, which no cancellation stops."""
    await asyncio.gather(*map(asyncio.wrap_future, list(_JOBS.get(set()))), return_exceptions=True)


class WorkflowLoop:
    def __init__(self) -> None:
        self._loop = clock.EventLoop()
        self._loop.set_task_factory(self._new_task)
        self._loop.set_default_executor(_TrackingExecutor(_THREADS))
        self._attempts = weakref.WeakKeyDictionary[asyncio.Task[Any], int | None]()
        self._started: set[asyncio.Task[None]] = set()
        # Not a daemon, or the threads that workflows start would be too, and couldn't be told from real daemons.
        self.thread = threading.Thread(target=self._run, name="workflows", daemon=False)
        self.thread.start()

    def call(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Call the function on the loop, from another thread."""
        self._loop.call_soon_threadsafe(function, *arguments)

    def start(self, work: Coroutine[Any, Any, None], attempt: int | None = None) -> None:
        """Start `work`, from the loop's own thread. Every asyncio task that it starts counts as the attempt's too."""
        context = contextvars.Context()
        context.run(_ATTEMPT.set, attempt)
        context.run(_JOBS.set, set())
        self._started.add(task := self._loop.create_task(work, context=context))
        task.add_done_callback(self._started.discard)

    def is_blocked(self) -> bool:
        answered = threading.Event()
        self.call(answered.set)
        return not answered.wait(_PING_S)

    def current_attempt(self) -> int | None:
        task = asyncio.current_task(self._loop)
        return self._attempts.get(task) if task else None

    def finish(self, timeout: float) -> None:
        """Wait for the tasks that attempts have left running, and for what they have handed to threads."""

        async def finish() -> None:
            while tasks := [task for task in asyncio.all_tasks() if self._attempts.get(task) is not None]:
                await asyncio.wait(tasks)
            await self._loop.shutdown_default_executor()

        with contextlib.suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(finish(), self._loop).result(timeout)

    def _new_task(self, loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
        task, context = asyncio.Task(work, loop=loop, **options), options.get("context")
        self._attempts[task] = _ATTEMPT.get() if context is None else context.get(_ATTEMPT)
        return task

    def _run(self) -> None:
        while True:
            # asyncio lets these out of the loop, after it has given them to whoever awaits the task that raised them.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self._loop.run_forever()


def stack_of(thread: threading.Thread) -> str:
    frame = sys._current_frames().get(thread.ident or 0)
    return user_stack(traceback.extract_stack(frame)) if frame else ""
