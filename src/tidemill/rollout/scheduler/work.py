"""The units of the queue: a task, the subtasks that its rollouts are split into, and the attempts at a subtask."""

from dataclasses import dataclass, field
from typing import Any

from tidemill.core.experience import Experience
from tidemill.rollout.messages import GRACE_S, BatchId
from tidemill.rollout.results import Outcome, Status, mean_by_name, reward_statistics
from tidemill.store.meta import BatchMeta

Priority = tuple[float, str, int, int]
"""A subtask's step, batch id, task number and first rollout. The lowest goes first."""

RUNNERS_OWN_STATE = ("workflow_id", "begin_time", "terminate_time", "model_version")
"""The keys of a runner's state that no workflow has set."""


@dataclass(eq=False, slots=True)
class QueuedTask:
    batch: BatchId
    step: int | None
    """Lower steps go first, and tasks without one go last."""
    number: int
    group_size: int
    payload: Any
    """What the runner gets. The queue doesn't look inside."""
    is_async: bool
    is_eval: bool
    was_held_up: bool = False
    open_subtasks: int = 0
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
        rollouts = [rollout for outcome in self.outcomes for rollout in outcome.rollouts]
        metrics = mean_by_name(rollout.metrics for rollout in rollouts)
        if self.is_eval:
            metrics = reward_statistics([each.reward for each in rollouts if each.reward is not None]) | metrics
        return Status(
            task=self.number,
            ok=self.failure is None,
            message=self.failure.error if self.failure else None,
            dropped=bool(self.failure and self.failure.dropped),
            attempts=self.attempts,
            timeouts=sum(outcome.timed_out for outcome in self.outcomes),
            interruptions=self.interruptions,
            completed_runs=len(rollouts),
            total_runs=self.group_size,
            metrics=[metrics],
            rows=BatchMeta.concat(outcome.rows for outcome in self.outcomes if outcome.rows and not self.failure),
            _failed_turns=self.failure.failed_turns if self.failure else [],
        )


@dataclass(eq=False, slots=True)
class Subtask:
    task: QueuedTask
    rollouts: tuple[int, ...]
    exclusive: bool
    """Whether it needs a runner to itself."""
    failures: int = 0
    lost_nodes: int = 0
    """How often its node has left while it ran."""
    freezes: int = 0
    """How often its runner has frozen, or it has failed after it was held up."""
    cut_offs: int = 0
    """How often its runner could not reach a store that was sound."""

    @property
    def priority(self) -> Priority:
        task = self.task
        return float("inf") if task.step is None else task.step, str(task.batch), task.number, self.rollouts[0]


@dataclass(eq=False, slots=True)
class Attempt:
    id: int
    subtask: Subtask
    runner: int
    started: float
    limit: float
    cancelled: float | None = None
    """When its task was cancelled. It holds its slot on the runner until the runner reports that it has ended."""
    held_up_s: float = 0.0
    """How long it may have had to wait for a process that was stopped, or for an engine."""

    @property
    def due(self) -> float:
        """If its runner hasn't answered by this time, something there is stuck."""
        end = self.started + self.limit
        if self.cancelled is not None:
            end = min(end, self.cancelled)
        return end + GRACE_S if self.subtask.task.is_async else end

    def failure(self, error: str, **details: Any) -> Outcome:
        """The outcome in which all its rollouts have failed."""
        return Outcome(list(self.subtask.rollouts), error, **details)
