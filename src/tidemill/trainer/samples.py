"""What the trainer learns from. No tensors."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tidemill.trainer.packing import TokenSequence

PerToken = NDArray[np.float32]
"""One value for each of a sample's positions."""


@dataclass(frozen=True, eq=False)
class Sample(TokenSequence):
    """A sequence whose tokens at `positions` are trained."""

    sampling_logprobs: PerToken
    advantage: float | PerToken
    rollout: Hashable
    """The same for all the sequences of one episode."""
    group: Hashable = None
    old_logprobs: PerToken | None = None
    """Under the weights that the step began with. None, or NaN for a token, while those are the present ones."""
    reference_logprobs: PerToken | None = None

    @property
    def trained_tokens(self) -> int:
        return len(self.positions)
