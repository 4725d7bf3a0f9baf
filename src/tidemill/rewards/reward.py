"""A run's reward, as workflows call it. A failure is always an error, and never a score.

A built-in reward runs in place. A user's runs in grader processes, started as they are needed, so that one which
blocks, hangs or crashes doesn't take the runner's other tasks with it.
"""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import count
from multiprocessing.connection import Pipe
from typing import Any

import cloudpickle

from tidemill.core.errors import UserCodeError
from tidemill.rewards.builtin import BUILT_IN
from tidemill.rewards.function import Reference, RewardFunction, Score

# How many calls of an async function one grader overlaps.
_ASYNC_CALLS = 256


@dataclass(frozen=True)
class Reward:
    """Small and picklable: it travels with every task, and equal ones in a runner share their graders."""

    source: str | bytes
    """A built-in reward's name, or the pickled reference to a user's function."""
    is_async: bool = False
    processes: int = 1

    @staticmethod
    def of(reference: Reference, processes: int) -> "Reward":
        if isinstance(reference, str) and reference in BUILT_IN:
            return Reward(reference)
        return Reward(cloudpickle.dumps(reference), RewardFunction(reference).is_async, processes)

    async def __call__(self, response: str, row: Mapping[str, Any]) -> Score:
        if isinstance(self.source, str):
            return await RewardFunction(self.source)(response, row)
        scoring = _pool(self).score(response, dict(row))
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(scoring, _graders_loop()))


class _Grader:
    def __init__(self, pickled: bytes) -> None:
        self.calls: dict[int, asyncio.Future[Score]] = {}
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

    async def score(self, response: str, row: dict[str, Any]) -> Score:
        number = next(self._numbers)
        self.calls[number] = asyncio.get_running_loop().create_future()
        try:
            with contextlib.suppress(OSError):  # the listener reports the death
                self._connection.send((number, response, row))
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
                loop.call_soon_threadsafe(self._settle, *self._connection.recv())
        self._kill()
        status = self._process.wait()
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(self._ended, status)

    def _settle(self, number: int, score: Score | None, error: str | None) -> None:
        if (call := self.calls.get(number)) is None or call.done():
            return
        if score is None:
            call.set_exception(UserCodeError(f"The reward function failed:\n{error}"))
        else:
            call.set_result(score)

    def _ended(self, status: int) -> None:
        self.usable = False
        self._connection.close()
        how = f"signal {-status}" if status < 0 else f"exit status {status}"
        for number in self.calls:
            self._settle(number, None, f"its process ended with {how}.")

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)


class _Pool:
    def __init__(self, pickled: bytes, processes: int, calls_each: int) -> None:
        self._pickled = pickled
        self._calls_each = calls_each
        self._room = asyncio.Semaphore(processes * calls_each)
        self._graders: list[_Grader] = []

    async def score(self, response: str, row: dict[str, Any]) -> Score:
        async with self._room:
            self._graders = [grader for grader in self._graders if grader.usable]
            grader = next((each for each in self._graders if len(each.calls) < self._calls_each), None)
            if grader is None:
                self._graders.append(grader := _Grader(self._pickled))
            return await grader.score(response, row)


@cache
def _graders_loop() -> asyncio.AbstractEventLoop:
    """Their own, since a plain workflow makes a new event loop for every call."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="graders", daemon=True).start()
    return loop


@cache
def _pool(reward: Reward) -> _Pool:
    assert isinstance(reward.source, bytes)
    return _Pool(reward.source, 1, _ASYNC_CALLS) if reward.is_async else _Pool(reward.source, reward.processes, 1)
