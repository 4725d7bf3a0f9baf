"""A sequence's share of a packed batch. No tensors."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Span:
    """A path of slots, whose last `new` are rows of this batch."""

    path: Indices
    new: int

    @property
    def start(self) -> int:
        """The position of its first row."""
        return len(self.path) - self.new


def common_length(first: Indices, second: Indices) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
