"""A run's metrics as curves of a bounded size. No I/O."""

import math
import re
from array import array
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tidemill.dashboard.ledger import Tally

MAX_POINTS = 600
_KEPT_LINES = 100
_SCORE = re.compile(r"(?:mixture/(?P<source>.+?)/)?(?:(?P<eval>eval)/(?:reward|parts/.*)|reward/(?:mean|parts/.*))")
_COUNTS_OF_UNSCORED = ("rollout/failed_tasks", "eval/failed_tasks", "eval/dropped_tasks")


class MetricsSummary:
    def __init__(self) -> None:
        self.first_and_last: list[dict[str, Any]] = []
        """The first and the latest lines, from which the run's warnings are computed."""
        self.has_unscored_tasks = False
        self._series: dict[str, tuple[array[int], array[float]]] = defaultdict(lambda: (array("q"), array("d")))

    def add(self, record: dict[str, Any]) -> None:
        step = record["step"] = int(record["step"])
        numbers = {key: value for key, value in record.items() if isinstance(value, int | float)}
        self.first_and_last.append(numbers)
        del self.first_and_last[_KEPT_LINES:-_KEPT_LINES]
        self.has_unscored_tasks |= any(numbers.get(key) for key in _COUNTS_OF_UNSCORED)
        for key, value in numbers.items():
            steps, values = self._series[key]
            steps.append(step)
            values.append(value)

    def curves(self) -> dict[str, dict[str, Any]]:
        return {key: _curve(*map(np.array, series)) for key, series in self._series.items() if key != "step"}


def _curve(steps: NDArray[np.int64], values: NDArray[np.float64]) -> dict[str, Any]:
    """Each point is a step's own value. A long run keeps the lowest and the highest of each stretch of steps, so that
    every dip is there to be clicked, and also has the stretches' `means`, from which its trend is drawn."""
    if len(steps) <= MAX_POINTS:
        return {"steps": steps.tolist(), "values": values.tolist(), "total": float(values.sum())}
    length = math.ceil(len(steps) / (MAX_POINTS // 2 - 1))
    stretches = np.pad(values, (0, -len(values) % length), constant_values=np.nan).reshape(-1, length)
    firsts = np.arange(0, len(steps), length)
    extremes = [firsts + choose(stretches, axis=1) for choose in (np.nanargmin, np.nanargmax)]
    kept = np.unique(np.concatenate([[0, len(steps) - 1], *extremes]))
    middles = (firsts + np.minimum(firsts + length, len(steps))) // 2
    means = {"steps": steps[middles].tolist(), "values": np.nanmean(stretches, axis=1).tolist()}
    return _curve(steps[kept], values[kept]) | {"total": float(values.sum()), "means": means}


def add_caveats(curves: dict[str, dict[str, Any]], tally: Callable[[str, int, str | None], Tally]) -> None:
    """Say which tasks each mean reward leaves out. `tally` takes a split, a step and a source, or None for all."""
    for key, curve in curves.items():
        if score := _SCORE.fullmatch(key):
            split = score["eval"] or "train"
            caveats = {step: _caveat(split, tally(split, step, score["source"])) for step in curve["steps"]}
            curve["caveats"] = {step: text for step, text in caveats.items() if text}


def _caveat(split: str, tally: Tally) -> str:
    # A training task that is dropped for its equal rewards still counts in the mean.
    outcomes = ("failed", "dropped") if split == "eval" else ("failed",)
    return ", ".join(f"{tally[each]:,} of {tally.total():,} tasks {each}" for each in outcomes if tally[each])
