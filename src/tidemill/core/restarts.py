"""When to stop restarting something that keeps failing. No I/O."""

_IN_A_ROW = 5


class RestartBudget:
    """Counts failures with no progress between them, so that a fault which always comes back ends the run."""

    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit or _IN_A_ROW
        self._furthest, self._failures = -1, 0

    def is_spent_by(self, progress: int) -> bool:
        """Count a failure at this point of progress, such as the run's step. True if it is time to give up."""
        self._failures = 1 if progress > self._furthest else self._failures + 1
        self._furthest = max(self._furthest, progress)
        return self._failures >= self.limit
