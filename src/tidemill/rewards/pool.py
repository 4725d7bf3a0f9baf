"""A runner's grader processes, started as they are needed.

A function that blocks, hangs or crashes in one doesn't take the runner's other tasks with it.
"""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading
from functools import cache
from itertools import count
from multiprocessing.connection import Pipe

from tidemill.core.errors import UserCodeError
from tidemill.core.scores import Score
from tidemill.rewards.function import Call


async def grade(pickled: bytes, processes: int, calls_per_grader: int, call: Call) -> list[Score]:
    """`pickled` holds the arguments of a `RewardFunction`. Calls with equal first arguments share their graders."""
    scoring = _pool(pickled, processes, calls_per_grader).score(call)
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(scoring, _graders_loop()))


class _Grader:
    def __init__(self, pickled: bytes) -> None:
        self.calls: dict[int, asyncio.Future[list[Score]]] = {}
        self.usable = True
        self._numbers = count()
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "tidemill.rewards.grader", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self._connection.send((sys.path, pickled))
        threading.Thread(target=self._listen, args=[asyncio.get_running_loop()], daemon=True).start()

    async def score(self, call: Call) -> list[Score]:
        number = next(self._numbers)
        self.calls[number] = asyncio.get_running_loop().create_future()
        try:
            with contextlib.suppress(OSError):  # the listener reports the death
                self._connection.send((number, call))
            return await self.calls[number]
        except asyncio.CancelledError:
            self.usable = False  # the function may never return, and only killing it can stop it
            raise
        finally:
            del self.calls[number]
            if not self.usable and not self.calls and self._process.returncode is None:
                self._kill()

    def _listen(self, loop: asyncio.AbstractEventLoop) -> None:
        with contextlib.suppress(EOFError, OSError, RuntimeError):  # the process has ended, or the loop has
            while True:
                loop.call_soon_threadsafe(self._resolve, *self._connection.recv())
        self._kill()
        status = self._process.wait()
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(self._ended, status)

    def _resolve(self, number: int, scores: list[Score] | None, error: str | None) -> None:
        if (call := self.calls.get(number)) is None or call.done():
            return
        if scores is None:
            call.set_exception(UserCodeError(f"The reward function failed:\n{error}"))
        else:
            call.set_result(scores)

    def _ended(self, status: int) -> None:
        self.usable = False
        self._connection.close()
        how = f"signal {-status}" if status < 0 else f"exit status {status}"
        for number in self.calls:
            self._resolve(number, None, f"its process ended with {how}.")

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)


class _GraderPool:
    def __init__(self, pickled: bytes, processes: int, calls_per_grader: int) -> None:
        self._pickled = pickled
        self._calls_per_grader = calls_per_grader
        self._capacity = asyncio.Semaphore(processes * calls_per_grader)
        self._graders: list[_Grader] = []

    async def score(self, call: Call) -> list[Score]:
        async with self._capacity:
            self._graders = [grader for grader in self._graders if grader.usable]
            grader = next((each for each in self._graders if len(each.calls) < self._calls_per_grader), None)
            if grader is None:
                self._graders.append(grader := _Grader(self._pickled))
            return await grader.score(call)


@cache
def _graders_loop() -> asyncio.AbstractEventLoop:
    """The graders have an event loop of their own, since a sync workflow makes a new event loop for every call."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="graders", daemon=True).start()
    return loop


_pool = cache(_GraderPool)
