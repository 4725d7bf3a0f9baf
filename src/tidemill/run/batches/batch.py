"""What came of a step's tasks, and how their runs compare. No I/O."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tidemill.rollout.results import Status
from tidemill.store.meta import BatchMeta
from tidemill.trainer.algorithms import Algorithm, has_spread, overlong_penalty

Split = Literal["train", "eval", "sampled"]
"""The last is the held-out tasks once more, sampled as in training, for a teacher to score."""


class Divergence(NamedTuple):
    """Sums over some of the student's tokens, whose means estimate its reverse KL to the teacher, and its entropy."""

    tokens: int
    kl: float
    entropy: float


@dataclass
class Group:
    """One task, and what came of it."""

    task: str
    source: str
    row: int
    place: str
    """Its file and line."""
    status: Status
    turns: list[dict[str, Any]]
    """The summary fields of each of its rows in the store."""
    advantages: dict[int, float | None] = field(default_factory=dict)
    left_behind_at: int | None = None
    """The step that first ran it, and didn't wait for it."""
    is_filtered: bool = False
    """Its rewards are all equal, so it is left out of the update, and its rows are gone."""
    penalties: dict[int, float] = field(default_factory=dict)
    """By run, if overlong answers are penalised."""
    divergences: list[tuple[int, Divergence]] = field(default_factory=list)
    """With a teacher: of each turn of each run, with the turn's number."""

    @property
    def lacks_spread(self) -> bool:
        known = [reward for reward in self.rewards.values() if reward is not None]
        return bool(known) and not has_spread(known)

    @property
    def rewards(self) -> dict[int, float | None]:
        """By run: the reward of its last turn that has one."""
        rewards: dict[int, float | None] = {}
        for turn in sorted(self.turns, key=lambda turn: (turn["run"], turn["turn"])):
            rewards[turn["run"]] = rewards.get(turn["run"]) if turn["reward"] is None else turn["reward"]
        return rewards


@dataclass
class Batch:
    step: int
    split: Split
    groups: list[Group]
    left_behind: list[int] = field(default_factory=list)
    """The numbers of the tasks that it didn't wait for."""
    timeout_s: float = 0.0
    """An attempt's limit when it was scheduled."""
    replaced_runners: int = 0
    replacements: list[int] = field(default_factory=list)
    """The numbers of the tasks beyond the plan's, that were run in place of filtered ones."""
    needs_rewards: bool = True

    @property
    def kept(self) -> list[Group]:
        return [group for group in self.groups if not group.is_filtered]

    @property
    def rows(self) -> BatchMeta:
        return BatchMeta.concat(group.status.rows for group in self.kept)

    @property
    def failures(self) -> list[Group]:
        return [group for group in self.groups if not group.status.ok and not group.status.dropped]

    def penalise_overlong(self, limit: int, share: float) -> None:
        """A run is as long as its longest turn."""
        for group in self.kept:
            for turn in group.turns:
                penalty = overlong_penalty(turn["response_tokens"], limit, share)
                group.penalties[turn["run"]] = max(penalty, group.penalties.get(turn["run"], 0.0))

    def compare_runs(self, algorithm: Algorithm) -> dict[str, list[Any]]:
        """Give each run its advantage within its group. Returns those as fields of `rows`."""
        for group in self.kept:
            rewards = group.rewards
            shaped = [None if each is None else each - group.penalties.get(run, 0) for run, each in rewards.items()]
            group.advantages = dict(zip(rewards, algorithm.group_advantages(shaped), strict=True))
        runs = [(group, turn["run"]) for group in self.kept for turn in group.turns]
        return {
            "episode": [f"{group.task}/{run}" for group, run in runs],
            "advantage": [group.advantages[run] for group, run in runs],
        }
