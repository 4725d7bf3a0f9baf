"""Summaries of a run's metrics and ledger, kept up to date by reading only the lines that have been appended."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import msgspec
import numpy as np

MAX_POINTS = 600
_CHUNK_BYTES = 2**22
_TAIL_BYTES = 4096
_KEPT_LINES = 100
_MAX_CAUSES = 200
_SHOWN_TASKS = 5


class Summary(Protocol):
    def add(self, record: dict[str, Any]) -> None: ...


S = TypeVar("S", bound=Summary)


class JournalFollower(Generic[S]):
    """Follows a journal like `tail -f`, and skips damaged lines. If a resume truncates it, the summary is rebuilt."""

    def __init__(self, path: Path, new_summary: Callable[[], S]) -> None:
        self._path, self._new_summary = path, new_summary
        self._reset()

    def _reset(self) -> None:
        self._summary, self._offset = self._new_summary(), 0
        self._tail = b""  # the last bytes read, which are gone from the file if it has been truncated

    def summary(self) -> S:
        for line in self._new_lines():
            try:
                self._summary.add(msgspec.json.decode(line, type=dict[str, Any]))
            except (ValueError, LookupError, TypeError, RecursionError):
                continue
        return self._summary

    def _new_lines(self) -> Iterator[bytes]:
        if not self._path.is_file():
            self._reset()
            return
        with self._path.open("rb") as file:
            file.seek(self._offset - len(self._tail))
            if file.read(len(self._tail)) != self._tail:
                self._reset()
                file.seek(0)
            while lines := file.readlines(_CHUNK_BYTES):
                whole = lines if lines[-1].endswith(b"\n") else lines[:-1]
                added = b"".join(whole)
                self._offset, self._tail = self._offset + len(added), (self._tail + added)[-_TAIL_BYTES:]
                yield from whole
                if whole is not lines:  # the last line is still being written
                    return


class MetricsSummary:
    def __init__(self) -> None:
        self.first_and_last: list[dict[str, Any]] = []
        """The first and the latest lines, from which the run's warnings are computed."""
        self._series: dict[str, tuple[array[int], array[float]]] = defaultdict(lambda: (array("q"), array("d")))

    def add(self, record: dict[str, Any]) -> None:
        step = record["step"] = int(record["step"])
        numbers = {key: value for key, value in record.items() if isinstance(value, int | float)}
        self.first_and_last.append(numbers)
        del self.first_and_last[_KEPT_LINES:-_KEPT_LINES]
        for key, value in numbers.items():
            steps, values = self._series[key]
            steps.append(step)
            values.append(value)

    def curves(self) -> dict[str, dict[str, Any]]:
        """One curve per metric. In a long run, each point is the mean of several steps."""
        curves = {}
        for key in self._series.keys() - {"step"}:
            steps, values = map(np.array, self._series[key])
            firsts = np.arange(0, len(steps), -(-len(steps) // MAX_POINTS))
            ends = np.append(firsts[1:], len(steps))
            means = np.add.reduceat(values, firsts) / (ends - firsts)
            curves[key] = {"steps": steps[ends - 1].tolist(), "values": means.tolist(), "total": float(values.sum())}
        return curves


@dataclass
class FailureCause:
    outcome: str
    gist: str
    """The error's last line, by which tasks are grouped."""
    message: str
    """The first task's full error."""
    count: int = 0
    last_step: int = 0
    tasks: list[dict[str, Any]] = field(default_factory=list)


class LedgerSummary:
    def __init__(self) -> None:
        self.causes: dict[tuple[str, str], FailureCause] = {}
        """Why tasks failed or were dropped."""
        self.steps_of: dict[tuple[str, str, int], list[int]] = defaultdict(list)
        """The steps that had a task, by its split, source and row."""

    def add(self, record: dict[str, Any]) -> None:
        split, source = str(record["task"]).partition("/")[0], record.get("source", "")
        self.steps_of[split, source, record["row"]].append(step := int(record["step"]))
        if (outcome := record["outcome"]) not in ("failed", "dropped"):
            return
        message = str(record.get("error") or record.get("reason"))
        gist = message.strip().rpartition("\n")[2][:300]
        if (outcome, gist) not in self.causes and len(self.causes) >= _MAX_CAUSES:
            gist = "Other causes, which ledger.jsonl has"
        cause = self.causes.setdefault((outcome, gist), FailureCause(outcome, gist, message))
        cause.count, cause.last_step = cause.count + 1, step
        if len(cause.tasks) < _SHOWN_TASKS:
            cause.tasks.append({"split": split, "source": source, "row": record["row"], "step": step})
