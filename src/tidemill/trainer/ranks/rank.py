"""What the trainer asks of its device. `Rank` answers for a lone process, and `FsdpRank` for one of several."""

import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tidemill.core.errors import StepInterrupted
from tidemill.model.language_model import LanguageModel
from tidemill.trainer.logprobs import token_logprobs
from tidemill.trainer.packing import TokenSequence, pack


class ForwardPass(NamedTuple):
    """The result of one micro-batch."""

    members: list[int]
    """Indexes of its sequences, among those given."""
    computed_tokens: int
    logprobs: Tensor
    entropies: Tensor


class Rank:
    index = 0
    world_size = 1
    interrupt: threading.Event | None = None
    """Every rank has one, or none has. Once any is set, all raise `StepInterrupted` before their next micro-batch."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model

    def forward(self, sequences: Sequence[TokenSequence], budget: int) -> Iterator[ForwardPass]:
        """A pass for each micro-batch. With gradients on, go backward through each before asking for the next.

        Once it is exhausted, the gradients of all ranks have been added to the master weights.
        """
        for batch in pack(sequences, budget):
            if self._is_interrupted():
                raise StepInterrupted
            yield ForwardPass(batch.members, len(batch.tokens), *token_logprobs(self._model, batch))

    def all_reduce(self, values: Tensor) -> Tensor:
        """The sum over the ranks."""
        return values

    def master_weight(self, name: str, parameter: Tensor) -> Tensor:
        """This rank's rows of a parameter, in float32."""
        return self._model.full_precision.get(name, parameter)

    def first_row(self, parameter: Tensor) -> int:
        return 0

    def gather(self, parameter: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """The whole parameter, in the model's dtype. Shards are in float32, so they can be had in another `dtype`."""
        return parameter.detach()

    def local(self, tensor: Tensor) -> Tensor:
        """What this rank holds of one of the module's tensors."""
        return tensor

    def _is_interrupted(self) -> bool:
        return self.interrupt is not None and bool(self.all_reduce(torch.tensor(int(self.interrupt.is_set()))))
