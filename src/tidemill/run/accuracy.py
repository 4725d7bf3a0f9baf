"""From each task's rewards to accuracy and pass@k, with intervals. No I/O."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from tidemill.rollout.results import pass_at, sizes_up_to

_Z = statistics.NormalDist().inv_cdf(0.975)


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def pass_rates(rewards: Sequence[Sequence[float]], pass_mark: float) -> dict[int, Estimate]:
    """pass@k for each k that all the tasks have enough rollouts for. pass@1 is the accuracy."""
    counts = [(sum(reward >= pass_mark for reward in task), len(task)) for task in rewards]
    return {
        k: wilson(statistics.fmean(pass_at(k, *each) for each in counts), len(counts))
        for k in sizes_up_to(min(count for _, count in counts))
    }


def wilson(rate: float, tasks: int) -> Estimate:
    """The 95% score interval. It counts tasks and not rollouts, since the rollouts of one task are correlated.

    A task's own pass rate is from 0 to 1, and so varies no more than a pass or a fail would: the interval errs wide.
    """
    spread = _Z**2 / tasks
    centre, half = rate + spread / 2, math.sqrt(spread * rate * (1 - rate) + spread**2 / 4)
    return Estimate(rate, max(0.0, (centre - half) / (1 + spread)), min(1.0, (centre + half) / (1 + spread)))
