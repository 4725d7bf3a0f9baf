"""From each task's rewards to accuracy, pass@k and paired differences, with intervals. No I/O."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from tidemill.core.errors import InputError, shown
from tidemill.core.numbers import bounded, mean
from tidemill.core.scores import finite_number
from tidemill.rollout.results import pass_at, sizes_up_to

_Z = statistics.NormalDist().inv_cdf(0.975)

Key = TypeVar("Key")


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Comparison(Generic[Key]):
    """Two models on the same tasks. A task is won if its mean reward is higher after than before."""

    difference: Estimate
    """Of the mean reward, after minus before, with its 95% interval."""
    won: list[Key]
    lost: list[Key]
    tied: list[Key]


def compare(before: Mapping[Key, Sequence[float]], after: Mapping[Key, Sequence[float]]) -> Comparison[Key] | None:
    """On the tasks that have a reward in both, if there are any."""
    if not (shared := [key for key, rewards in after.items() if rewards and before.get(key)]):
        return None
    pairs = [(mean(before[key]), mean(after[key])) for key in shared]
    # The same rewards in another order can have a mean that differs by rounding.
    differences = [0.0 if math.isclose(*pair, abs_tol=1e-12) else bounded(pair[1] - pair[0]) for pair in pairs]
    means, by_key = [each for pair in pairs for each in pair], dict(zip(shared, differences, strict=True))
    return Comparison(
        _paired_interval(differences, bounded(max(means) - min(means)) or 1.0),
        sorted((key for key in shared if by_key[key] > 0), key=lambda key: -by_key[key]),
        sorted((key for key in shared if by_key[key] < 0), key=lambda key: by_key[key]),
        [key for key in shared if not by_key[key]],
    )


def _paired_interval(differences: Sequence[float], span: float) -> Estimate:
    """Agresti and Min's (2005), for rewards that range over `span`.

    It adds a tie, half a win and half a loss. Without those, a few tasks that all agree would give it no width.
    """
    value, count = mean(differences), len(differences) + 2
    centre, squares = value * (len(differences) / count), math.fsum((each / span) ** 2 for each in differences) + 1
    half = span * (_Z * math.sqrt((squares / count - (centre / span) ** 2) / count))
    return Estimate(value, min(value, bounded(centre - half)), max(value, bounded(centre + half)))


def check_pass_mark(pass_mark: float) -> None:
    if finite_number(pass_mark) is None:
        raise InputError(f"--pass-mark is {shown(pass_mark)}. It must be a finite number.")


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
