"""What the page needs of a run's ledger: when each task ran, and why some have failed or were dropped. No I/O."""

import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from tidemill.dashboard.causes import Diagnosis, diagnose, shared_heading

_MAX_CAUSES = 200
_SHOWN_TASKS = 5
_OTHER_CAUSES = Diagnosis("Other causes, which ledger.jsonl has", "", ())

Tally = Counter[str]
"""The number of tasks with each outcome."""

_diagnose = lru_cache(64)(diagnose)  # dynamic sampling drops thousands of tasks with the same words


@dataclass(frozen=True, slots=True)
class Failure:
    """A task that has failed or was dropped."""

    task: str
    split: str
    step: int
    source: str
    row: int
    outcome: str
    error: str
    """Whole for the first tasks of a cause, and only its heading for the others."""


@dataclass
class Cause:
    outcome: str
    heading: str
    place: str
    count: int = 0
    last_step: int = 0
    tasks: list[Failure] = field(default_factory=list)
    """The first few."""


class LedgerSummary:
    def __init__(self) -> None:
        self.causes: dict[tuple[str, ...], Cause] = {}
        self.steps_of: dict[tuple[str, str, int], list[int]] = defaultdict(list)
        """The steps that had a task, by its split, source and row."""
        self.failures: dict[tuple[str, int], list[Failure]] = defaultdict(list)
        """By split and step."""
        self._tallies: dict[tuple[str, int], dict[str, Tally]] = defaultdict(lambda: defaultdict(Counter))

    def add(self, record: dict[str, Any]) -> None:
        task, source, row, step = str(record["task"]), record.get("source", ""), record["row"], int(record["step"])
        split, outcome = task.partition("/")[0], record["outcome"]
        self.steps_of[split, source, row].append(step)
        self._tallies[split, step][source][outcome] += 1
        if outcome not in ("failed", "dropped"):
            return
        error = str(record.get("error") or record.get("reason"))
        cause = self._cause(outcome, diagnosis := _diagnose(error))
        cause.count, cause.last_step = cause.count + 1, step
        is_shown = cause.count <= _SHOWN_TASKS
        failure = Failure(task, split, step, source, row, outcome, error if is_shown else sys.intern(diagnosis.heading))
        self.failures[split, step].append(failure)
        if is_shown:
            cause.tasks.append(failure)

    def tally(self, split: str, step: int, source: str | None) -> Tally:
        by_source = self._tallies.get((split, step), {})
        return sum((each for name, each in by_source.items() if source in (None, name)), Counter())

    def _cause(self, outcome: str, diagnosis: Diagnosis) -> Cause:
        if (outcome, *diagnosis.key) not in self.causes and len(self.causes) >= _MAX_CAUSES:
            diagnosis = _OTHER_CAUSES
        cause = self.causes.setdefault((outcome, *diagnosis.key), Cause(outcome, diagnosis.heading, diagnosis.place))
        cause.heading = shared_heading(cause.heading, diagnosis.heading)
        return cause
