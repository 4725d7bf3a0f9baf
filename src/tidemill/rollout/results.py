"""What comes back from an attempt, and the one status that a task's attempts add up to."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tidemill.core.experience import Experience
from tidemill.core.numbers import mean
from tidemill.store.meta import BatchMeta

_PASS_MARK = 1.0


class RolloutResult(NamedTuple):
    """A rollout that has succeeded."""

    reward: float | None
    metrics: dict[str, float]


@dataclass
class Outcome:
    """How one attempt at some of a task's rollouts has ended."""

    failed_rollouts: list[int] = field(default_factory=list)
    error: str | None = None
    dropped: bool = False
    """Whether the failure is one that no retry can fix."""
    timed_out: bool = False
    loop_blocked: bool = False
    """Whether the event loop was blocked when its time ran out, perhaps by another attempt."""
    lost_store: str | None = None
    """The address of the store, if its rollouts have failed only because that could not be reached."""
    seconds: float = 0.0
    rollouts: list[RolloutResult] = field(default_factory=list)
    experiences: list[Experience] = field(default_factory=list)
    rows: BatchMeta | None = None
    """Where the experiences are instead, if the scheduler has a store."""
    failed_turns: list[dict[str, Any]] = field(default_factory=list)
    """The summary fields of what the failed rollouts had sampled."""


@dataclass(frozen=True)
class Status:
    """How a task ended. It is `ok` only if every one of its rollouts succeeded."""

    task: int
    """Its number, as in `eid.task`. Tasks are numbered from 0 in the order they are scheduled."""
    ok: bool
    message: str | None
    dropped: bool
    attempts: int
    """The attempts that count against `max_retry_times`, for the subtask that needed most."""
    timeouts: int
    interruptions: int
    """Attempts that were lost through no known fault of their own, and so not counted."""
    completed_runs: int
    total_runs: int
    metrics: list[dict[str, float]]
    rows: BatchMeta
    """Its rows in the store: those of accepted attempts only, and none unless it is `ok`."""
    _failed_turns: list[dict[str, Any]] = field(default_factory=list, repr=False, compare=False)
    """Of the attempt that has made it fail, for the run's record."""


def timeout_message(limit: float, stack: str) -> str:
    message = f"The attempt timed out after {limit:.3g} s."
    return f"It was at:\n{stack.rstrip()}\n{message}" if stack else message


def mean_by_name(reports: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Each name's mean, over the reports that have it."""
    values: dict[str, list[float]] = {}
    for report in reports:
        for name, value in report.items():
            values.setdefault(name, []).append(value)
    return {name: mean(each) for name, each in values.items()}


def reward_statistics(rewards: Sequence[float]) -> dict[str, float]:
    """The mean, spread and pass@k of an evaluation task's rollouts. One passes with a reward of 1 or more."""
    count = len(rewards)
    if not count or not all(map(math.isfinite, rewards)):
        return {}
    passing = sum(reward >= _PASS_MARK for reward in rewards)
    passes = {f"pass@{k}": pass_at(k, passing, count) for k in sizes_up_to(count)}
    return {"reward/mean": mean(rewards), "reward/std": statistics.pstdev(rewards)} | passes


def pass_at(k: int, passing: int, count: int) -> float:
    """pass@k: the chance that at least one of k rollouts, drawn from `count`, passes (Chen et al., 2021)."""
    return 1 - math.comb(count - passing, k) / math.comb(count, k)


def sizes_up_to(count: int) -> list[int]:
    """The values of k to report: the powers of two below `count`, and `count` itself."""
    return sorted({2**power for power in range(count.bit_length())} | {count})
