"""Planning a step's updates: their rollouts, loss weights and learning rate, and the split among ranks. No tensors.

The weights are fixed here, over a whole update. So the gradient can't depend on how the update is then split among
ranks or into micro-batches.
"""

import math
import random
from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from tidemill.trainer.algorithms import ALGORITHMS
from tidemill.trainer.config import TrainerConfig

Update = dict[Hashable, float]
"""The rollouts that one optimiser step computes, each with the weight of one of its tokens in the loss."""


class Trainable(Protocol):
    """A rollout, or one of its sequences."""

    @property
    def group(self) -> Hashable: ...
    @property
    def rollout(self) -> Hashable: ...
    @property
    def advantage(self) -> Any: ...
    @property
    def trained_tokens(self) -> int: ...


def plan_updates(batch: Sequence[Trainable], config: TrainerConfig, max_new_tokens: int, seed: int = 0) -> list[Update]:
    """A rollout whose advantage is 0 counts towards the mean, but is left out, so that it costs no forward pass.

    It stays in if a KL penalty or a user's loss may have a use for it. An update that is left empty is dropped.
    """
    needs_all = bool(config.kl_coefficient) or config.loss is not None
    needed = {each.rollout for each in batch if needs_all or np.any(each.advantage)}
    updates = []
    for indexes in mini_batches([each.group for each in batch], config.mini_batches, config.epochs, seed):
        tokens: Counter[Hashable] = Counter()
        for index in indexes:
            tokens[batch[index].rollout] += batch[index].trained_tokens
        weights = ALGORITHMS[config.algorithm].token_weights(list(tokens.values()), max_new_tokens)
        updates.append({rollout: weight for rollout, weight in zip(tokens, weights, strict=True) if rollout in needed})
    return [update for update in updates if update]


def mini_batches(groups: Sequence[Hashable], count: int, epochs: int, seed: int) -> list[list[int]]:
    """Each mini-batch of each epoch, as indexes into `groups`. A group stays whole, so it still shares its prompt."""
    by_group: dict[Hashable, list[int]] = {}
    for index, group in enumerate(groups):
        by_group.setdefault(group, []).append(index)
    members, shuffler, batches = list(by_group.values()), random.Random(seed), []
    for _ in range(epochs):
        shuffler.shuffle(members)
        batches += [sorted(index for group in members[part::count] for index in group) for part in range(count)]
    return [batch for batch in batches if batch]


def split_among_ranks(tokens: Sequence[int], shared: Sequence[int], ranks: int) -> list[slice]:
    """Cut a list of rollouts into one slice for each rank, so that the busiest rank computes as little as it can.

    Rollout i has `tokens[i]`. It shares `shared[i]` of them with the one before it, which a rank that has both
    computes once.
    """

    def starts(limit: int) -> list[int]:
        found, load = [], limit + 1
        for index, (own, common) in enumerate(zip(tokens, shared, strict=True)):
            if (load := load + own - common) > limit:
                found.append(index)
                load = own
        return found

    limits = range(max(tokens, default=0), sum(tokens) + 1)
    cuts = starts(limits[bisect_left(limits, True, key=lambda limit: len(starts(limit)) <= ranks)])
    return [slice(*ends) for ends in pairwise([*cuts, *[len(tokens)] * (ranks + 1 - len(cuts))])]


def learning_rate(config: TrainerConfig, step: int, total_steps: int) -> float:
    """It depends on the step alone, so a resume has nothing to restore.

    Steps count from 1, and none has a rate of 0, which would waste its rollouts.
    """
    if step <= config.warmup_steps:
        return config.learning_rate * step / config.warmup_steps
    progress = (step - 1 - config.warmup_steps) / (total_steps - config.warmup_steps)
    factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return config.learning_rate * factors[config.schedule]
