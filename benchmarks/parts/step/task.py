"""The user's code of `step.py`'s runs of Tidemill. Rewards are random, so that no group is skipped."""

import random
from typing import Any


def score(response: str) -> float:
    return random.random()


class Lookup:
    """An environment that answers each reply with the next of the tool's results, and ends when it has none left."""

    def __init__(self, results: list[str]) -> None:
        self._results = iter(results)

    def reset(self, row: dict[str, Any]) -> None:
        pass

    def step(self, action: str) -> tuple[str | None, float, bool]:
        result = next(self._results, None)
        return result, random.random(), result is None
