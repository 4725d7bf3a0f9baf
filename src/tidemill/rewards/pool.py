"""A runner's grader processes, started as they are needed.

A function that blocks, hangs or crashes in one doesn't take the runner's other tasks with it. The calls of a grader
that has frozen go to a new one, with all their time.
"""

import asyncio
import contextlib
import math
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from functools import cache
from itertools import count
from multiprocessing.connection import Pipe
from queue import SimpleQueue
from typing import NamedTuple

import psutil

from tidemill.cluster.runtime.stopped import frozen_cpu_s, is_stopped
from tidemill.core.errors import UserCodeError
from tidemill.core.process import clock
from tidemill.core.scores import Score
from tidemill.rewards.function import Call

_LOOK_S = 0.5
# A function can stop its own process, so a call is sent to no more graders than this.
_MOST_FREEZES = 5
# After so many, a call shares its grader with no other, so that only the one at fault goes on freezing.
_FREEZES_TO_SUSPECT = 2


class Stop(NamedTuple):
    """A grader has been stopped for so much longer. If it has been killed for that, there is a message."""

    seconds: float
    message: str | None = None


stop_listeners: list[Callable[[Stop], None]] = []


class _Frozen(Exception):
    """The grader has been killed for that."""


async def grade(
    pickled: bytes, processes: int, calls_per_grader: int, call: Call, timeout_s: float | None
) -> list[Score] | None:
    """`pickled` holds the arguments of a `RewardFunction`. Calls with equal first arguments share their graders.

    Returns None if the call has taken `timeout_s`. Its grader is then ended, as soon as it has no other call.
    """
    scoring = _pool(pickled, processes, calls_per_grader, timeout_s is not None).score(call, timeout_s)
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(scoring, _graders_loop()))


class _Grader:
    def __init__(self, pickled: bytes, is_timed: bool) -> None:
        self.calls: dict[int, asyncio.Future[list[Score]]] = {}
        self.usable = True
        self._numbers = count()
        self._ready_at = math.inf
        """When it was last starting, importing or stopped. No call's clock starts before then."""
        self._outgoing: SimpleQueue[bytes | None] = SimpleQueue()
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "tidemill.rewards.grader", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self._status = psutil.Process(self._process.pid)
        self._watching = asyncio.create_task(self._watch())
        self._outgoing.put(pickle.dumps((sys.path, pickled, is_timed)))
        threading.Thread(target=self._send, daemon=True).start()
        threading.Thread(target=self._listen, args=[asyncio.get_running_loop()], daemon=True).start()

    async def score(self, call: Call, timeout_s: float | None) -> list[Score] | None:
        number, sent_at = next(self._numbers), clock.now()
        self.calls[number] = result = asyncio.get_running_loop().create_future()
        try:
            self._outgoing.put(pickle.dumps((number, call)))
            while timeout_s is not None and not result.done():
                if (left := max(sent_at, self._ready_at) + timeout_s - clock.now()) <= 0:
                    if self._has_stopped():
                        continue
                    self.usable = False
                    return None
                await asyncio.wait([result], timeout=min(left, timeout_s))
            return await result
        except asyncio.CancelledError:
            self.usable = False  # the function may never return, and only killing it can stop it
            raise
        finally:
            del self.calls[number]
            if not self.usable and not self.calls and self._process.returncode is None:
                self._kill()

    def _has_stopped(self) -> bool:
        if has_stopped := is_stopped(self._status):
            self._ready_at = max(self._ready_at, clock.now())
        return has_stopped

    async def _watch(self) -> None:
        ran_at, cpu_s = clock.now(), None
        while cpu_s is None or not clock.is_frozen(ran_at):
            await asyncio.sleep(_LOOK_S)
            if self._has_stopped() and self.calls:
                _tell(Stop(_LOOK_S))
            before, cpu_s = cpu_s, frozen_cpu_s(self._status)
            if cpu_s is None or cpu_s != before:
                ran_at = clock.now()
        self.usable = False
        _tell(Stop(0, f"A reward process (pid {self._process.pid}) has frozen, and is killed."))
        self._kill()
        for call in self.calls.values():
            if not call.done():
                call.set_exception(_Frozen())

    def _send(self) -> None:
        """On a thread, since a function that holds the GIL keeps its grader from reading, and no clock may stop."""
        with self._connection:
            for message in iter(self._outgoing.get, None):
                with contextlib.suppress(OSError):  # the listener reports the death
                    self._connection.send_bytes(message)

    def _listen(self, loop: asyncio.AbstractEventLoop) -> None:
        with contextlib.suppress(EOFError, OSError, RuntimeError):  # the process has ended, or the loop has
            while True:
                if message := self._connection.recv():
                    loop.call_soon_threadsafe(self._resolve, *message)
                else:
                    self._ready_at = clock.now()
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
        self._watching.cancel()
        self._outgoing.put(None)
        how = f"signal {-status}" if status < 0 else f"exit status {status}"
        for number in self.calls:
            self._resolve(number, None, f"its process ended with {how}.")

    def _kill(self) -> None:
        """With its group, and with children that have a group of their own."""
        children = []
        with contextlib.suppress(ProcessLookupError, PermissionError, psutil.Error):
            os.killpg(self._process.pid, signal.SIGSTOP)  # so that it starts no more of them
            children = psutil.Process(self._process.pid).children(recursive=True)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        for child in children:
            with contextlib.suppress(psutil.Error):
                child.kill()


class _GraderPool:
    def __init__(self, pickled: bytes, processes: int, calls_per_grader: int, is_timed: bool) -> None:
        self._pickled, self._is_timed = pickled, is_timed
        self._calls_per_grader = calls_per_grader
        self._capacity = asyncio.Semaphore(processes * calls_per_grader)
        self._graders: list[_Grader] = []
        self._isolation = asyncio.Semaphore(processes)
        self._isolated: list[_Grader] = []

    async def score(self, call: Call, timeout_s: float | None) -> list[Score] | None:
        async with self._capacity:
            for freezes in range(_MOST_FREEZES):
                with contextlib.suppress(_Frozen):
                    if freezes < _FREEZES_TO_SUSPECT or self._calls_per_grader == 1:
                        return await self._free_grader(self._graders, self._calls_per_grader).score(call, timeout_s)
                    async with self._isolation:
                        return await self._free_grader(self._isolated, 1).score(call, timeout_s)
        if timeout_s is None:
            raise UserCodeError("The reward function failed:\nits process freezes again and again.")
        return None

    def _free_grader(self, graders: list[_Grader], most_calls: int) -> _Grader:
        graders[:] = [grader for grader in graders if grader.usable]
        grader = next((each for each in graders if len(each.calls) < most_calls), None)
        if grader is None:
            graders.append(grader := _Grader(self._pickled, self._is_timed))
        return grader


def _tell(stop: Stop) -> None:
    for listener in stop_listeners:
        listener(stop)


@cache
def _graders_loop() -> asyncio.AbstractEventLoop:
    """The graders have an event loop of their own, since a sync workflow makes a new event loop for every call."""
    loop = clock.EventLoop()
    threading.Thread(target=loop.run_forever, name="graders", daemon=True).start()
    return loop


_pool = cache(_GraderPool)
