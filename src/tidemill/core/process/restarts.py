"""When to stop restarting something that keeps failing. No I/O."""

_IN_A_ROW = 5


class RestartBudget:
    """Counts failures with no progress between them, so that a fault which always comes back ends the run."""

    def __init__(self, limit: int | None = None) -> None:
        self._limit = limit or _IN_A_ROW
        self._furthest, self._failures = -1, 0

    def record_failure(self, progress: int) -> bool:
        """`progress` is how far things have got, such as the run's step. Returns whether it is time to give up."""
        self._failures = 1 if progress > self._furthest else self._failures + 1
        self._furthest = max(self._furthest, progress)
        return self._failures >= self._limit
