"""What the scheduler and a runner send each other."""

from typing import Any, NamedTuple

from tidemill.rollout.payload import Parcel
from tidemill.rollout.scheduler.work import BatchId


class Order(NamedTuple):
    """One attempt at some of a task's runs."""

    attempt: int
    workflow: Parcel
    task: Parcel
    batch: BatchId
    step: int
    number: int
    runs: tuple[int, ...]
    limit_s: float


class Routes(NamedTuple):
    """Where a run's requests and rows go. Of two, the one with the higher number holds."""

    number: int
    engines: dict[str, Any]
    store: str | None


class Report(NamedTuple):
    """What has happened on a runner since its last report."""

    outcomes: list[tuple[int, Parcel]]
    state: dict[str, Any]
    is_last: bool


class Verdict(NamedTuple):
    """Why a runner is stuck."""

    culprit: int | None
    """The attempt, if it is known."""
    where: str
