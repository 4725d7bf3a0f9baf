"""From rows in the store to the samples that the trainer learns from."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from tidemill.model.attention.spans import Indices
from tidemill.run.batches.batch import TrainingRollout
from tidemill.trainer.samples import Sample

FIELDS = ["tokens", "logprobs", "versions", "action_mask", "temperature", "allowed"]


def positions_of(tokens: Tensor, mask: Tensor) -> Indices:
    """The positions of the trained tokens. The mask covers only those after the prompt."""
    return (mask.nonzero()[:, 0] + len(tokens) - len(mask)).numpy()


def collate(
    rollouts: Sequence[TrainingRollout], columns: Mapping[str, Any]
) -> tuple[list[Sample], dict[int, dict[int, int]]]:
    """`columns` has the rows of the rollouts, in their order. With no rows, the store gives no columns.

    Returns the samples, and for each rollout how many of its tokens each policy version has sampled.
    """
    rows = zip(*(columns.get(name, ()) for name in FIELDS), strict=True)
    samples, versions_by_rollout = [], {}
    for each in rollouts:
        own = [next(rows) for _ in each.rows.rows]
        advantages, versions = np.broadcast_to(each.advantage, sum(int(row[3].sum()) for row in own)), []
        for tokens, logprobs, its_versions, sampled, temperature, allowed in own:
            count, mask = int(sampled.sum()), sampled & ((its_versions < 0) | (its_versions >= (each.min_version or 0)))
            advantage, advantages = advantages[:count][mask[sampled].numpy()], advantages[count:]
            if len(advantage):
                sequence = tokens.long().numpy(), positions_of(tokens, mask), temperature
                sampling = logprobs[mask].numpy()
                samples.append(Sample(*sequence, sampling, advantage, each.rollout, each.group, allowed=allowed))
                versions.append(its_versions[mask & (its_versions >= 0)].numpy())
        known, counts = np.unique(np.concatenate(versions), return_counts=True)
        versions_by_rollout[each.rollout] = dict(zip(known.tolist(), counts.tolist(), strict=True))
    return samples, versions_by_rollout
