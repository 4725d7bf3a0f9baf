"""The units of the queue: a task, the pieces that its runs are split into, and the attempts at a piece."""

from dataclasses import dataclass, field
from typing import Any

from tidemill.core.experience import Experience
from tidemill.rollout.results import Outcome, Status, mean_by_name, reward_statistics
from tidemill.store.meta import BatchMeta

BatchId = int | str
Rank = tuple[float, str, int, int]
"""A piece's place in the queue: its batch's step and name, its task's number, and its first run."""

GRACE_S = 2.0
"""How long an async attempt has to end, once it is cancelled or out of time. A plain one can't be made to."""
RUNNERS_OWN_STATE = ("workflow_id", "begin_time", "terminate_time", "model_version")
"""The keys of a runner's state that no workflow has set."""


@dataclass(eq=False, slots=True)
class QueuedTask:
    batch: BatchId
    step: int | None
    """Lower steps go first, and tasks without one go last."""
    number: int
    runs: int
    payload: Any
    """For the runner. The queue doesn't look inside."""
    is_async: bool
    is_eval: bool
    open_pieces: int = 0
    attempts: int = 0
    interruptions: int = 0
    outcomes: list[Outcome] = field(default_factory=list)
    failure: Outcome | None = None

    @property
    def experiences(self) -> list[Experience]:
        if self.failure:
            return []
        return sorted((each for outcome in self.outcomes for each in outcome.experiences), key=lambda e: e.eid.run)

    @property
    def status(self) -> Status:
        runs = [run for outcome in self.outcomes for run in outcome.runs]
        metrics = mean_by_name(run.metrics for run in runs)
        if self.is_eval:
            metrics = reward_statistics([run.reward for run in runs if run.reward is not None]) | metrics
        return Status(
            task=self.number,
            ok=self.failure is None,
            message=self.failure.error if self.failure else None,
            dropped=bool(self.failure and self.failure.dropped),
            attempts=self.attempts,
            timeouts=sum(outcome.timed_out for outcome in self.outcomes),
            interruptions=self.interruptions,
            completed_runs=len(runs),
            total_runs=self.runs,
            metrics=[metrics],
            rows=BatchMeta.concat(outcome.rows for outcome in self.outcomes if outcome.rows and not self.failure),
        )


@dataclass(eq=False, slots=True)
class Piece:
    task: QueuedTask
    runs: tuple[int, ...]
    alone: bool
    """It needs a runner to itself."""
    failures: int = 0
    lost_nodes: int = 0
    """How often its node has left while it ran."""

    @property
    def rank(self) -> Rank:
        step = self.task.step
        return float("inf") if step is None else step, str(self.task.batch), self.task.number, self.runs[0]


@dataclass(eq=False, slots=True)
class Attempt:
    id: int
    piece: Piece
    runner: int
    started: float
    limit: float
    cancelled: float | None = None
    """When its task was cancelled. It holds its place on the runner until that says it has ended."""

    @property
    def due(self) -> float:
        """If its runner hasn't answered by this time, something there is stuck."""
        end = self.started + self.limit
        if self.cancelled is not None:
            end = min(end, self.cancelled)
        return end + GRACE_S if self.piece.task.is_async else end
