"""When to stop replacing a part that dies. No I/O."""

_IN_A_ROW = 5


class RestartBudget:
    """A fault that comes back at the same step every time would otherwise be met for good."""

    def __init__(self) -> None:
        self._furthest, self._count = -1, 0

    def is_spent_by(self, step: int) -> bool:
        """Note a death, with the run at that step."""
        self._count = 1 if step > self._furthest else self._count + 1
        self._furthest = max(self._furthest, step)
        return self._count >= _IN_A_ROW
