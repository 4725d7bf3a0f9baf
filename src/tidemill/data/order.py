"""The order in which a run goes through its task file: a function of the seed, so a resume needs only a position."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from tidemill.core.seeds import derive_seed


def row_at(position: int, rows: int, seed: int) -> tuple[int, int]:
    """The epoch and the row of a run's task number `position`. Each epoch has every row once."""
    epoch, offset = divmod(position, rows)
    return epoch, int(_shuffle(rows, seed, epoch)[offset])


@lru_cache(maxsize=2)
def _shuffle(rows: int, seed: int, epoch: int) -> NDArray[np.int64]:
    # NumPy promises that this older generator's output will never change, so an upgrade can't reorder a run.
    return np.random.RandomState(derive_seed("order", seed, epoch) % 2**32).permutation(rows)
