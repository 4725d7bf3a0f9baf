"""What comes back from an attempt, and the one status that a task's attempts add up to."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tidemill.core.experience import Experience
from tidemill.store.meta import BatchMeta


@dataclass
class Outcome:
    """Of one attempt at some of a task's runs."""

    failed_runs: list[int] = field(default_factory=list)
    error: str | None = None
    dropped: bool = False
    """The failure is one that no retry can mend."""
    run_metrics: list[dict[str, float]] = field(default_factory=list)
    experiences: list[Experience] = field(default_factory=list)
    rows: BatchMeta = field(default_factory=BatchMeta)
    """Where the experiences are instead, if the scheduler has a store."""


@dataclass(frozen=True)
class Status:
    """How a task ended. It is `ok` only if every one of its runs succeeded."""

    task: int
    """Its number, as in `eid.task`. Tasks are numbered from 0 in the order they are scheduled."""
    ok: bool
    message: str | None
    dropped: bool
    attempts: int
    completed_runs: int
    total_runs: int
    metrics: list[dict[str, float]]
    rows: BatchMeta
    """Its rows in the store: those of accepted attempts only, and none unless it is `ok`."""


def summarise(task: int, runs: int, attempts: int, outcomes: Sequence[Outcome], failure: Outcome | None) -> Status:
    run_metrics = [metrics for outcome in outcomes for metrics in outcome.run_metrics]
    return Status(
        task=task,
        ok=failure is None,
        message=failure.error if failure else None,
        dropped=bool(failure and failure.dropped),
        attempts=attempts,
        completed_runs=len(run_metrics),
        total_runs=runs,
        metrics=[mean_by_name(run_metrics)],
        rows=BatchMeta.concat(outcome.rows for outcome in outcomes if outcome.rows and not failure),
    )


def mean_by_name(reports: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Each name's mean, over the reports that have it."""
    values: dict[str, list[float]] = {}
    for report in reports:
        for name, value in report.items():
            values.setdefault(name, []).append(value)
    return {name: statistics.fmean(each) for name, each in values.items()}
