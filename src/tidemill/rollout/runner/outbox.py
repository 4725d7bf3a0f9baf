"""What a runner has yet to tell the scheduler. Any thread may use it."""

import threading
import time
from collections.abc import Iterable

from tidemill.rewards.pool import Stop
from tidemill.rollout.messages import RunnerReport
from tidemill.rollout.payload import Payload
from tidemill.serving.wrapper import Scalar
from tidemill.workflows.finished import FinishedEpisode


class Outbox:
    def __init__(self, state_interval_s: float) -> None:
        self._interval_s = state_interval_s
        self._changed = threading.Condition()
        self._unfinished: set[int] = set()
        self._outcomes: list[tuple[int, Payload]] = []
        self._state: dict[str, Scalar] = {}
        self._stops: list[Stop] = []
        self._episodes: list[tuple[int, FinishedEpisode]] = []
        self._taken_at = 0.0
        self._is_closed = False

    def expect(self, attempts: Iterable[int]) -> None:
        with self._changed:
            self._unfinished.update(attempts)

    def add_outcome(self, attempt: int, outcome: Payload) -> None:
        with self._changed:
            if not self._is_closed:
                self._unfinished.discard(attempt)
                self._outcomes.append((attempt, outcome))
                self._changed.notify()

    def add_episode(self, attempt: int, episode: FinishedEpisode) -> None:
        with self._changed:
            self._episodes.append((attempt, episode))
            self._changed.notify()

    def add_state(self, state: dict[str, Scalar]) -> None:
        with self._changed:
            self._state.update(state)
            self._changed.notify()

    def add_stop(self, stop: Stop) -> None:
        with self._changed:
            self._stops.append(stop)
            self._changed.notify()

    def take(self) -> RunnerReport:
        """Wait for an outcome, or for a change of state once the last report is an interval old."""
        with self._changed:
            while not (self._outcomes or self._episodes or self._stops or self._is_closed):
                delay = self._taken_at + self._interval_s - time.monotonic() if self._state else None
                if delay is not None and delay <= 0:
                    break
                self._changed.wait(delay)
            report = RunnerReport(self._outcomes, self._state, self._is_closed, self._stops, self._episodes)
            self._outcomes, self._state, self._stops, self._episodes = [], {}, [], []
            self._taken_at = time.monotonic()
        return report

    def close(self) -> None:
        """Take no more outcomes."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def close_unless_finished(self, attempt: int) -> bool:
        with self._changed:
            if attempt in self._unfinished:
                self.close()
            return self._is_closed
