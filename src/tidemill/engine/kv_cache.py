"""The KV cache's tensors: for each slot, every layer's key and value, and the final hidden state."""

import math

import torch
from torch import Tensor

from tidemill.engine.cache_size import CACHE_BYTES_ON_CPU, cache_bytes_on_gpu
from tidemill.model.attention.interface import ForwardContext
from tidemill.model.attention.layout import Layout, PathTable
from tidemill.model.language_model import LanguageModel

_FIRST_SLOTS = 1024


class KVCache:
    """It grows by doubling, so that a small job never pays for all of `capacity`. Growing moves its tensors."""

    def __init__(self, model: LanguageModel, capacity: int) -> None:
        self.size = 0
        self._model, self.capacity = model, capacity
        self._tensors = [torch.empty(0, *shape, dtype=model.dtype, device=model.device) for shape in model.slot_shapes]

    def grow_to(self, slots: int) -> None:
        if slots <= (old_size := self.size):
            return
        self.size = min(self.capacity, max(slots, 2 * old_size, _FIRST_SLOTS))
        for index, tensor in enumerate(self._tensors):
            self._tensors[index] = tensor.new_empty(self.size, *tensor.shape[1:])
            self._tensors[index][:old_size] = tensor

    def compute(self, tokens: Tensor, layout: Layout | PathTable) -> None:
        """Run the model on these tokens, which are the layout's rows, and fill their slots."""
        *states, hidden = self._tensors
        unwritten = iter(states)

        def write(tensor: Tensor, rows: Tensor) -> Tensor:
            return tensor.index_copy_(0, layout.row_slots, rows.to(tensor.dtype))

        def keep(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            return write(next(unwritten), keys), write(next(unwritten), values)

        if (decode_step := self._model.acceleration.decode_step) and isinstance(layout, PathTable):
            write(hidden, decode_step(tokens, layout, states))
        else:
            write(hidden, self._model.hidden(tokens, ForwardContext(layout, keep)))

    def logits(self, slots: Tensor) -> Tensor:
        """The logits of the token that follows each slot."""
        return self._model.logits(self._tensors[-1].index_select(0, slots))


def default_capacity(model: LanguageModel, shares_gpu: bool) -> int:
    """How many tokens fit in the default memory budget."""
    budget = CACHE_BYTES_ON_CPU
    if model.device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(model.device)
        budget = cache_bytes_on_gpu(total, total - free, is_shared=shares_gpu)
    return max(_FIRST_SLOTS, budget // (sum(math.prod(shape) for shape in model.slot_shapes) * model.dtype.itemsize))
