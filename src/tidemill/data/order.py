"""The order in which a run goes through its task file: a function of the seed, so a resume needs only a position."""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from tidemill.core.seeds import derive_seed

_HALF = Fraction(1, 2)


def row_at(position: int, rows: int, seed: int) -> tuple[int, int]:
    """The epoch and the row of a run's task number `position`. Each epoch has every row once."""
    epoch, offset = divmod(position, rows)
    return epoch, int(_shuffle(rows, seed, epoch)[offset])


def draw_at(position: int, weights: Sequence[float]) -> tuple[int, int]:
    """Which of several files has a run's task number `position`, and how many tasks that file has supplied before it.

    A file's k-th task is due at (k + 1/2) / weight. So every stretch of the run has the files in proportion.
    """
    exact = [Fraction(str(weight)) for weight in weights]
    shortly_before = max(0, position - len(exact)) / sum(exact)
    drawn = [math.floor(shortly_before * weight + _HALF) for weight in exact]
    while True:
        next_file = min(range(len(exact)), key=lambda index: (drawn[index] + _HALF) / exact[index])
        if sum(drawn) == position:
            return next_file, drawn[next_file]
        drawn[next_file] += 1


@lru_cache(maxsize=64)
def _shuffle(rows: int, seed: int, epoch: int) -> NDArray[np.int64]:
    # NumPy promises that this older generator's output will never change, so an upgrade can't reorder a run.
    return np.random.RandomState(derive_seed("order", seed, epoch) % 2**32).permutation(rows)
