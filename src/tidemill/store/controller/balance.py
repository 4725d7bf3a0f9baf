"""Partitioning weights into shares of equal count and nearly equal sum."""

import heapq
from collections.abc import Sequence

import numpy as np

_SWAPS_PER_SHARE = 8


def balance(weights: Sequence[int], shares: int) -> list[list[int]]:
    """Returns each share's positions in `weights`, whose length must be a multiple of `shares`."""
    size = len(weights) // shares
    members: list[list[int]] = [[] for _ in range(shares)]
    lightest = [(0, share) for share in range(shares)]
    for position in sorted(range(len(weights)), key=lambda position: -weights[position]):
        load, share = heapq.heappop(lightest)
        members[share].append(position)
        if len(members[share]) < size:
            heapq.heappush(lightest, (load + weights[position], share))

    # A step takes as long as its heaviest share, so swap items with the lightest while that narrows the gap.
    positions, values = np.array(members), np.array(weights, dtype=np.int64)
    loads = values[positions].sum(1)
    for _ in range(min(_SWAPS_PER_SHARE * shares, 1000)):
        heavy, light = loads.argmax(), loads.argmin()
        gap, order = loads[heavy] - loads[light], np.argsort(values[positions[light]])
        ours, theirs = values[positions[heavy]], values[positions[light]][order]
        nearest = (np.searchsorted(theirs, ours - gap / 2)[:, None] - [0, 1]).clip(0, size - 1)
        gaps_after = np.abs(gap - 2 * (ours[:, None] - theirs[nearest]))
        if gaps_after.min() >= gap:
            break
        mine, other = gaps_after.argmin() // 2, order[nearest.flat[gaps_after.argmin()]]
        positions[heavy, mine], positions[light, other] = positions[light, other], positions[heavy, mine]
        loads[[heavy, light]] = values[positions[[heavy, light]]].sum(1)
    return [sorted(share) for share in positions.tolist()]
