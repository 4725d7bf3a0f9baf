"""How long the next attempt may take. No clock of its own.

A limit that learnt only from successes could never follow tasks that stay slower, since none would succeed. So it is
also raised after 4 timeouts of tasks newer than any that has succeeded, or when over half of the last 64 tasks have
timed out. Consecutive timeouts are not enough, since a few hung tasks among good ones always time out last.
"""

import math
from collections import deque

from tidemill.rollout.config import SchedulerConfig

_REMEMBERED_TASKS = 256
_NEW_TIMEOUTS = 4
_RECENT_TASKS = 64
_MIN_S = 0.1  # below this, a limit would measure the machine's noise


class TimeLimit:
    def __init__(self, config: SchedulerConfig) -> None:
        self._max_s = config.max_timeout
        self._config = config.dynamic_timeout
        self._times: deque[float] = deque(maxlen=_REMEMBERED_TASKS)
        self._recent: deque[int | None] = deque(maxlen=_RECENT_TASKS)  # a task that timed out, or None for a success
        self._successes = 0
        self._newest_success = -1
        self._timeouts = 0
        self._raised_from = 0.0
        self.seconds = self._max_s

    def succeeded(self, task: int, seconds: float) -> None:
        """Training task number `task` has succeeded."""
        if not self._config.enable:
            return
        self._successes += 1
        self._times.append(seconds)
        self._recent.append(None)
        if task > self._newest_success:
            self._newest_success, self._timeouts, self._raised_from = task, 0, 0.0
        self._update()

    def timed_out(self, task: int, limit: float) -> None:
        """An attempt at training task number `task` has run into `limit`."""
        # Attempts that started before the limit was raised must not raise it again.
        if self.seconds == self._max_s or limit <= self._raised_from:
            return
        self._timeouts += task > self._newest_success
        if task not in self._recent:
            self._recent.append(task)
        if self._timeouts == _NEW_TIMEOUTS or len(self._recent) - self._recent.count(None) > _RECENT_TASKS / 2:
            self._timeouts, self._raised_from = 0, max(limit, self.seconds)
            self._recent.clear()
            self._times.clear()
            self._times.append(self._raised_from * max(1, 2 / self._config.ratio))  # so that the limit at least doubles
            self._update()

    def _update(self) -> None:
        if self._successes >= self._config.warmup_tasks:
            mean = math.fsum(self._times) / len(self._times)
            self.seconds = min(self._max_s, max(_MIN_S, self._config.ratio * mean))
