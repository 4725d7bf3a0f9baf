"""The reference policy: the model as the run began, which the KL penalty pulls towards."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

from tidemill.model.language_model import LanguageModel
from tidemill.model.loading.placing import CPU
from tidemill.trainer.optimizer import trained_parameters
from tidemill.trainer.ranks.rank import Rank


class Reference:
    """Make it before a checkpoint is loaded. With an adapter it holds nothing, and otherwise a copy of the weights."""

    def __init__(self, model: LanguageModel, rank: Rank, *, offloads: bool) -> None:
        self._adapter = model.adapter
        self._is_sharded = model.is_sharded
        self._parameters = [] if model.adapter else [*map(rank.local, trained_parameters(model).values())]
        self.weights = [each.data.to(CPU if offloads else each.device, copy=True) for each in self._parameters]
        """The reference's, or while that is in place, the policy's."""

    def in_place(self) -> AbstractContextManager[None]:
        """Within the block, the model computes as the reference."""
        return self._adapter.disabled() if self._adapter else self._swapped()

    @contextmanager
    def _swapped(self) -> Iterator[None]:
        with ExitStack() as stack:  # so that running out of memory halfway leaves no mixture of the two
            for index in range(len(self._parameters)):
                self._swap(index)
                stack.callback(self._swap, index)
            yield

    @torch.no_grad()
    def _swap(self, index: int) -> None:
        parameter, other = self._parameters[index], self.weights[index]
        if self._is_sharded or other.device != parameter.device:  # FSDP keeps a view of each shard
            self.weights[index] = parameter.detach().to(other.device, copy=True)
            parameter.copy_(other)
        else:
            parameter.data, self.weights[index] = other, parameter.data
