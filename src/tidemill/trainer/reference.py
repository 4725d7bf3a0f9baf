"""The reference policy: the model as the run began, which the KL penalty pulls towards."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from tidemill.model.language_model import LanguageModel
from tidemill.trainer.optimizer import trained_parameters


class Reference:
    """Make it before a checkpoint is loaded. With an adapter it holds nothing, and otherwise a copy of the weights."""

    def __init__(self, model: LanguageModel) -> None:
        self._adapter = model.adapter
        self._is_sharded = model.is_sharded
        self._parameters = [] if model.adapter else list(trained_parameters(model).values())
        self._other_weights = [parameter.data.clone() for parameter in self._parameters]

    def in_place(self) -> AbstractContextManager[None]:
        """Within the block, the model computes as the reference."""
        return self._adapter.disabled() if self._adapter else self._swapped()

    @contextmanager
    def _swapped(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for index, parameter in enumerate(self._parameters):
            if self._is_sharded:  # FSDP keeps a view of each shard, so the values must move
                present = parameter.detach().clone()
                parameter.copy_(self._other_weights[index])
                self._other_weights[index] = present
            else:
                parameter.data, self._other_weights[index] = self._other_weights[index], parameter.data
