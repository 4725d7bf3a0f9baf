"""What the scheduler and a runner send each other, and the time limits that both sides go by."""

from typing import Any, NamedTuple

from tidemill.rewards.pool import Stop
from tidemill.rollout.payload import Payload
from tidemill.workflows.finished import FinishedEpisode

BatchId = int | str

GRACE_S = 2.0
"""How long an async attempt has to end, once it is cancelled or out of time. A sync one can't be interrupted."""
IMPORT_S = 30.0
"""How long importing a workflow may take, if that is more than its attempt's limit."""


class Assignment(NamedTuple):
    """Tells a runner to make one attempt at some of a task's rollouts."""

    attempt: int
    workflow: Payload
    task: Payload
    batch: BatchId
    step: int
    task_number: int
    rollouts: tuple[int, ...]
    limit_s: float


class Routes(NamedTuple):
    """The engines that take a runner's requests, by name, and the address of the store that takes its rows."""

    engines: dict[str, Any]
    store: str | None


class RunnerReport(NamedTuple):
    """What has happened on a runner since its last report."""

    outcomes: list[tuple[int, Payload]]
    state: dict[str, Any]
    is_last: bool
    stops: list[Stop]
    """Of its reward processes."""
    episodes: list[tuple[int, FinishedEpisode]]
    """Those that have finished before their attempt."""


class Diagnosis(NamedTuple):
    """Why a runner is stuck: the attempt at fault, if that is known, and the stack of the code that hangs."""

    culprit: int | None
    stack: str
