"""From a batch's rewards, and its teacher's scores, to the advantage of every rollout that is trained on. No I/O."""

from typing import Any

import numpy as np

from tidemill.run.batches.batch import Batch, Group, TrainingRollout
from tidemill.run.config import RunConfig
from tidemill.trainer.algorithms import Algorithm, overlong_penalty


def compute_advantages(batch: Batch, algorithm: Algorithm, config: RunConfig) -> list[TrainingRollout]:
    """A rollout with no advantage or no token to train is left out. Groups keep their advantages, for the record."""
    rollouts: list[TrainingRollout] = []
    # By name, so that the order in which tasks have finished can't reach the mini-batches.
    for group in sorted(batch.kept, key=lambda group: group.task):
        _compare_rewards(group, algorithm, config)
        for rollout, indexes in group.rollouts.items():
            advantage: Any = group.advantages[rollout]
            if algorithm.distils:
                log_ratios = np.concatenate([group.teacher_scores[index].log_ratios for index in indexes])
                advantage = config.teacher.kl_coef * log_ratios + config.teacher.reward_weight * (advantage or 0.0)
            turns = [group.turns[index] for index in indexes]
            trained = sum(turn["response_tokens"] for turn in turns) - group.stale_tokens(indexes)
            if advantage is not None and trained:
                rows, prompt = group.status.rows.select(indexes), turns[0]["prompt_tokens"]
                sizes = prompt, sum(turn["length"] for turn in turns), trained
                rollouts.append(TrainingRollout(group.task, len(rollouts), rows, advantage, *sizes, group.min_version))
    return rollouts


def _compare_rewards(group: Group, algorithm: Algorithm, config: RunConfig) -> None:
    if share := config.train.overlong_share:
        for rollout, indexes in group.rollouts.items():
            longest = max(group.turns[index]["response_tokens"] for index in indexes)
            group.penalties[rollout] = overlong_penalty(longest, config.rollout.max_new_tokens, share)
    rewards = group.rewards
    shaped = [None if each is None else each - group.penalties.get(rollout, 0) for rollout, each in rewards.items()]
    group.advantages = dict(zip(rewards, algorithm.group_advantages(shaped), strict=True))
