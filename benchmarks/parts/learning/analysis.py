"""What `learning.py` makes of a run's evaluations. No I/O."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations, pairwise
from statistics import fmean
from typing import Any

from parts.learning.sides import Evaluation

from tidemill.run.evaluation.accuracy import Estimate, compare, wilson

Row = Mapping[str, Any]


def cost_of_gain(curve: Sequence[Evaluation], gain: float, unit: str) -> float:
    """The `seconds` or `rollouts` until the reward has first risen so far, interpolated. Infinite if it never has."""
    score = fmean(curve[0].rewards) + gain
    for before, after in pairwise(curve):
        if (high := fmean(after.rewards)) >= score:
            low, start, end = fmean(before.rewards), getattr(before, unit), getattr(after, unit)
            return start + (end - start) * (score - low) / (high - low)
    return math.inf


def gain(curve: Sequence[Evaluation]) -> Estimate:
    """From the first evaluation to the last, with its paired 95% interval."""
    before, after = ({row: [reward] for row, reward in enumerate(each.rewards)} for each in (curve[0], curve[-1]))
    comparison = compare(before, after)
    assert comparison
    return comparison.difference


def best_constant(rows: Sequence[Row]) -> Estimate:
    """The score of the commonest answer. Only the answer itself gets a full score in these data sets."""
    return wilson(max(Counter(row["answer"] for row in rows).values()) / len(rows), len(rows))


def is_well_formed(response: str, row: Row) -> bool:
    """Whether it is the given words in any order, or a list of any of the given numbers, written as the answer is."""
    metadata, text = row["metadata"], response.strip()
    if "words" in metadata:
        return sorted(text.split(", ")) == sorted(metadata["words"])
    numbers = metadata["original_numbers"]
    return any(text == str(list(kept)) for size in range(len(numbers) + 1) for kept in combinations(numbers, size))


def by_dataset(evaluation: Evaluation, rows: Sequence[Row]) -> dict[str, Estimate]:
    """For each, the share of answers that are well-formed, and the accuracy among those."""
    figures = {}
    for name in dict.fromkeys(row["metadata"]["source_dataset"] for row in rows):
        its = [index for index, row in enumerate(rows) if row["metadata"]["source_dataset"] == name]
        formed = [evaluation.rewards[i] for i in its if is_well_formed(evaluation.responses[i], rows[i])]
        figures[f"{name}, well-formed"] = wilson(len(formed) / len(its), len(its))
        if formed:
            figures[f"{name}, right among those"] = wilson(fmean(formed), len(formed))
    return figures
