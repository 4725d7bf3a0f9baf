"""Which rank trains on which of a step's rollouts. No I/O."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from tidemill.run.batches.batch import TrainingRollout
from tidemill.trainer.updates import Update, split_among_ranks


class RankAssignment(NamedTuple):
    """One rank's part of a step."""

    rollouts: list[TrainingRollout]
    updates: list[Update]
    """Every rank has as many, since ranks step together. Some may be empty."""


def assign(rollouts: Sequence[TrainingRollout], updates: Sequence[Update], ranks: int) -> list[RankAssignment]:
    """Split each update evenly by tokens. Neighbours stay together, so that a group shares its prompt where it can.

    A rollout that is in no update goes to some rank all the same, which checks its staleness.
    """
    shares: list[list[Update]] = [[] for _ in range(ranks)]
    for update in updates:
        members = [each for each in rollouts if each.rollout in update]
        shared = [0, *(min(a.prompt_tokens, b.prompt_tokens) * (a.group == b.group) for a, b in pairwise(members))]
        for share, own in zip(shares, split_among_ranks([each.tokens for each in members], shared, ranks), strict=True):
            share.append({each.rollout: update[each.rollout] for each in members[own]})
    idle = sorted({each.rollout for each in rollouts}.difference(*updates))
    wanted = [set(idle[rank::ranks]).union(*share) for rank, share in enumerate(shares)]
    return [
        RankAssignment([each for each in rollouts if each.rollout in ids], share)
        for ids, share in zip(wanted, shares, strict=True)
    ]
