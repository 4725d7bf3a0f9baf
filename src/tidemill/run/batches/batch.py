"""A step's batch: each task's group of rollouts, as the driver knows it. The tokens stay in the store. No I/O."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tidemill.core.experience import Message
from tidemill.rollout.results import Status
from tidemill.store.meta import BatchMeta
from tidemill.trainer.algorithms import has_spread

Split = Literal["train", "eval", "sampled"]
"""`sampled` is the held-out tasks again, sampled as in training, for a teacher to score."""


class Divergence(NamedTuple):
    """Sums over some of the student's tokens. Their means estimate its reverse KL to the teacher, and its entropy."""

    tokens: int
    kl: float
    entropy: float


class TeacherScores(NamedTuple):
    """What the teacher makes of one row."""

    log_ratios: NDArray[np.float32]
    """For each sampled token, the teacher's log-probability minus the student's."""
    divergences: dict[int, Divergence]
    """By turn."""


class TrainingRollout(NamedTuple):
    """What a rank is told of a rollout that it trains on."""

    group: str
    """The task's name."""
    rollout: int
    """An id that is unique within the step, unlike its index in its group."""
    rows: BatchMeta
    advantage: float | NDArray[np.float32]
    """One for the rollout, or one for each trained token of its rows."""
    prompt_tokens: int
    """The length of its first prompt, which its group may share."""
    tokens: int
    """The length of all its sequences."""
    trained_tokens: int
    min_version: int | None = None
    """Tokens of older policy versions are not trained on, nor counted above. They keep their entries of `advantage`."""


@dataclass
class Group:
    """One task, and its rollouts."""

    task: str
    """Its name in the ledger."""
    number: int | None
    """Its place in the order of the run's training tasks."""
    source: str
    row: int
    place: str
    """Its file and line."""
    status: Status
    turns: list[dict[str, Any]]
    """The summary fields of each of `status.rows`. The field `run` is the index of a turn's rollout."""
    teacher_scores: list[TeacherScores] = field(default_factory=list)
    """For each of those rows, if there is a teacher."""
    chat: list[Message] = field(default_factory=list)
    """Its row's prompt."""
    advantages: dict[int, float | None] = field(default_factory=dict)
    """By rollout."""
    penalties: dict[int, float] = field(default_factory=dict)
    """By rollout, if overlong completions are penalised."""
    left_behind_at: int | None = None
    """The step that first ran it, and didn't wait for it."""
    is_filtered: bool = False
    """Its rewards are all equal, so dynamic sampling has dropped it and cleared its rows."""
    versions: list[dict[int, int]] = field(default_factory=list)
    """For each row, how many of its sampled tokens each policy version has sampled, where that is known."""
    min_version: int | None = None
    """Tokens of older versions are left out of its step."""
    resampled: int = 0
    """How often it has finished before, and then grown too stale."""
    record_id: str = ""
    """In the journal."""
    is_restored: bool = False
    """It has come from the journal."""

    @cached_property
    def rollouts(self) -> dict[int, list[int]]:
        """For each rollout, the indexes of its turns in `turns`, first to last."""
        rollouts: dict[int, list[int]] = {}
        for rollout, _, index in sorted((turn["run"], turn["turn"], i) for i, turn in enumerate(self.turns)):
            rollouts.setdefault(rollout, []).append(index)
        return rollouts

    @cached_property
    def rewards(self) -> dict[int, float | None]:
        """For each rollout, the reward of its last turn that has one."""
        given = {rollout: [self.turns[i]["reward"] for i in turns[::-1]] for rollout, turns in self.rollouts.items()}
        return {rollout: next((each for each in its if each is not None), None) for rollout, its in given.items()}

    @property
    def version_range(self) -> tuple[int, int] | None:
        known = set[int]().union(*self.versions)
        return (min(known), max(known)) if known else None

    @property
    def newest_version(self) -> int | None:
        """None if any token is of no known version, and so never stale."""
        known = sum(sum(its.values()) for its in self.versions)
        has_unknown = known < sum(turn["response_tokens"] for turn in self.turns)
        return None if has_unknown or not self.version_range else self.version_range[1]

    def stale_tokens(self, indexes: Iterable[int]) -> int:
        """How many tokens of those rows are older than `min_version`."""
        if (oldest := self.min_version) is None:
            return 0
        return sum(count for i in indexes for version, count in self.versions[i].items() if version < oldest)

    @property
    def lacks_spread(self) -> bool:
        known = [reward for reward in self.rewards.values() if reward is not None]
        return bool(known) and not has_spread(known)


@dataclass
class Batch:
    step: int
    split: Split
    groups: list[Group]
    needs_rewards: bool
    timeout_s: float
    """An attempt's time limit when the batch was scheduled."""
    replaced_runners: int
    left_behind: list[int] = field(default_factory=list)
    """The numbers of the tasks that the step didn't wait for."""
    replacements: list[int] = field(default_factory=list)
    """The numbers of the further tasks that were run in place of filtered ones."""

    @property
    def kept(self) -> list[Group]:
        return [group for group in self.groups if not group.is_filtered]

    @property
    def failures(self) -> list[Group]:
        return [group for group in self.groups if not group.status.ok and not group.status.dropped]
