"""The KV cache's tensors: for each slot, every layer's key and value, and the final hidden state.

Recurrent layers have stored states instead, of which there are far fewer than slots.
"""

import math

import torch
from torch import Tensor

from tidemill.engine.cache_size import CACHE_BYTES_ON_CPU, RESERVED_STATES, cache_bytes_on_gpu, stored_states
from tidemill.model.attention.interface import ForwardContext
from tidemill.model.attention.layout import Layout, PathTable
from tidemill.model.language_model import LanguageModel
from tidemill.model.recurrent.segments import Segments, Steps

_FIRST_SLOTS = 1024


class KVCache:
    """It grows by doubling, so that a small job never pays for all of `capacity`. Growing moves its tensors."""

    def __init__(self, model: LanguageModel, capacity: int, state_capacity: int = 0) -> None:
        self.size, self.state_count = 0, RESERVED_STATES
        self._model, self.capacity, self._state_capacity = model, capacity, state_capacity
        self._recurrent = [torch.zeros(RESERVED_STATES, *shape, device=model.device) for shape in model.state_shapes]
        self._tensors = [torch.empty(0, *shape, dtype=model.dtype, device=model.device) for shape in model.slot_shapes]

    def grow_to(self, slots: int, states: int) -> None:
        if slots > self.size:
            self.size = min(self.capacity, max(slots, 2 * self.size, _FIRST_SLOTS))
            _grow(self._tensors, self.size)
        if states > self.state_count:
            self.state_count = min(self._state_capacity, max(states, 2 * self.state_count))
            _grow(self._recurrent, self.state_count)

    def compute(self, tokens: Tensor, layout: Layout | PathTable, segments: Segments | Steps | None = None) -> None:
        """Run the model on these tokens, which are the layout's rows, and fill their slots."""
        *keys_and_values, hidden = self._tensors
        unwritten = iter(keys_and_values)

        def write(tensor: Tensor, rows: Tensor) -> Tensor:
            return tensor.index_copy_(0, layout.row_slots, rows.to(tensor.dtype))

        def keep(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            return write(next(unwritten), keys), write(next(unwritten), values)

        if segments:
            stored = iter(self._recurrent)
            recurrence = self._model.recurrence(segments, lambda _: next(stored))
            write(hidden, self._model.hidden(tokens, ForwardContext(layout, keep), recurrence))
        elif (decode_step := self._model.acceleration.decode_step) and isinstance(layout, PathTable):
            write(hidden, decode_step(tokens, layout, keys_and_values))
        else:
            write(hidden, self._model.hidden(tokens, ForwardContext(layout, keep)))

    def logits(self, slots: Tensor) -> Tensor:
        """The logits of the token that follows each slot."""
        return self._model.logits(self._tensors[-1].index_select(0, slots))


def _grow(tensors: list[Tensor], rows: int) -> None:
    """One at a time, so that only one is ever held twice."""
    for index, tensor in enumerate(tensors):
        tensors[index] = tensor.new_empty(rows, *tensor.shape[1:])
        tensors[index][: len(tensor)] = tensor


def default_capacity(model: LanguageModel, shares_gpu: bool, states: int) -> int:
    """How many tokens fit in the default memory budget, beside that many states."""
    each = sum(map(math.prod, model.slot_shapes)) * model.dtype.itemsize
    return max(_FIRST_SLOTS, (_budget(model, shares_gpu) - states * _state_bytes(model)) // each)


def state_capacity(model: LanguageModel, shares_gpu: bool, max_sequences: int) -> int:
    """0 for a model with no recurrent layers."""
    return stored_states(_budget(model, shares_gpu), _state_bytes(model), max_sequences) if model.state_shapes else 0


def _state_bytes(model: LanguageModel) -> int:
    return sum(map(math.prod, model.state_shapes)) * torch.float32.itemsize


def _budget(model: LanguageModel, shares_gpu: bool) -> int:
    if model.device.type != "cuda":
        return CACHE_BYTES_ON_CPU
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(model.device)
    return cache_bytes_on_gpu(total, total - free, is_shared=shares_gpu)
