"""A clock for time limits, which stands still while this process is suspended: by Ctrl-Z, a sleep or a frozen cgroup.

A thread reads the system's clock five times a second. A long gap between two readings is a suspension, except for the
CPU time that the process has used in it, as in compiled code that holds the GIL.
"""

import asyncio
import contextlib
import math
import os
import threading
import time
from collections.abc import AsyncIterator, Callable

FROZEN_S = 3.0
"""How long a process may be stopped while its watcher runs."""
WAKING_S = 20.0
"""The same after a suspension, since processes are continued in any order."""
_TICK_S, _GAP_S = 0.2, 1.0


class Clock:
    """The decisions, without a thread. It must be read more often than once in `_GAP_S`."""

    def __init__(self) -> None:
        self.read_at, self._cpu_s = math.inf, 0.0
        self.suspended_s = 0.0
        self.resumed_at = -math.inf

    def read(self, system_s: float, cpu_s: float) -> float:
        if (gap_s := (system_s - self.read_at) - (cpu_s - self._cpu_s)) > _GAP_S:
            self.suspended_s += gap_s - _TICK_S
            self.resumed_at = system_s - self.suspended_s
        self.read_at, self._cpu_s = system_s, cpu_s
        return system_s - self.suspended_s


_clock, _lock = Clock(), threading.RLock()


def now() -> float:
    """As `time.monotonic`, less the suspensions since the first call."""
    with _lock:
        system_s, is_first = time.monotonic(), _clock.read_at == math.inf
        if not is_first and system_s - _clock.read_at < _TICK_S / 2:  # the CPU time costs a system call
            return system_s - _clock.suspended_s
        seconds = _clock.read(system_s, time.process_time())
        if is_first:
            threading.Thread(target=_tick, name="clock", daemon=True).start()
        return seconds


def suspended_s() -> float:
    """How long this process has been suspended in all."""
    now()
    return _clock.suspended_s


def has_just_resumed() -> bool:
    return now() - _clock.resumed_at < WAKING_S


def is_frozen(stopped_since: float) -> bool:
    """Whether to give up on another process, which this one has seen stopped since that time."""
    stopped_s = now() - stopped_since
    return stopped_s >= (WAKING_S if stopped_since < _clock.resumed_at + FROZEN_S else FROZEN_S)


class EventLoop(asyncio.SelectorEventLoop):
    """All its timers go by this clock, those of libraries and of users' code too."""

    def time(self) -> float:
        return now()


class Timer:
    """As `call_later`, by this clock, on any event loop."""

    def __init__(self, delay_s: float, callback: Callable[[], object]) -> None:
        self.when, self._callback = now() + delay_s, callback
        self._handle = asyncio.get_running_loop().call_later(delay_s, self._ring)

    def cancel(self) -> None:
        self._handle.cancel()

    def _ring(self) -> None:
        if (left_s := self.when - now()) > 0:
            self._handle = asyncio.get_running_loop().call_later(left_s, self._ring)
        else:
            self._callback()


@contextlib.asynccontextmanager
async def timeout(seconds: float | None) -> AsyncIterator[None]:
    """As `asyncio.timeout`, by this clock, on any event loop."""
    async with asyncio.timeout(None) as limit:
        timer = None if seconds is None else Timer(seconds, lambda: limit.reschedule(-math.inf))
        try:
            yield
        finally:
            if timer:
                timer.cancel()


def _tick() -> None:
    while True:
        time.sleep(_TICK_S)
        now()


def _forget_thread() -> None:
    global _lock
    _lock, _clock.read_at = threading.RLock(), math.inf


os.register_at_fork(after_in_child=_forget_thread)
