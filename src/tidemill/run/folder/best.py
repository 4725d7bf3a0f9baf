"""Which evaluation is a run's best. It is read from the metrics, which a resume rolls back. No I/O."""

from collections.abc import Iterable, Mapping
from typing import Any

Rewards = Mapping[int, float]
"""The held-out reward by step."""


def held_out_rewards(metrics: Iterable[Mapping[str, Any]]) -> dict[int, float]:
    """With the unscored tasks, or a step would gain by failing on the hard ones."""
    scored = (line for line in metrics if line.get("eval/reward") is not None)
    return {line["step"]: line.get("eval/reward_with_unscored", line["eval/reward"]) for line in scored}


def best_of(rewards: Rewards, steps: Iterable[int] | None = None) -> int | None:
    """The step with the highest reward, among `steps` if those are given. Of equals, the earliest."""
    candidates = rewards.keys() if steps is None else rewards.keys() & steps
    return max(sorted(candidates), key=rewards.__getitem__, default=None)


def has_run_out(patience: int, rewards: Rewards) -> bool:
    """Whether that many evaluations have followed the best. A patience of 0 never runs out."""
    best = best_of(rewards) or 0
    return 0 < patience <= sum(step > best for step in rewards)
