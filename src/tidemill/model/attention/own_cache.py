"""A model's own KV cache, on the plain path. transformers' would copy all of it to add each token."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicLayer

_GROWTH = 8  # it grows by an eighth


class _AppendingLayer(DynamicLayer):
    """Its keys and values, [batch, heads, tokens, dim], are views of tensors that have room for more."""

    _whole: tuple[Tensor, ...] = ()

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        held: Any = self.keys, self.values
        start, end = held[0].shape[-2], held[0].shape[-2] + key_states.shape[-2]
        if not self._whole or self._whole[0].shape[-2] < end:
            self._whole = tuple(
                each.new_empty(*each.shape[:-2], end + end // _GROWTH + _GROWTH, each.shape[-1]) for each in held
            )
            for whole, old in zip(self._whole, held, strict=True):
                whole[..., :start, :] = old
        for whole, new in zip(self._whole, (key_states, value_states), strict=True):
            whole[..., start:end, :] = new
        self.keys, self.values = keys, values = tuple(whole[..., :end, :] for whole in self._whole)
        return keys, values


def append_in_place(cache: Any) -> None:
    """Have the cache's layers of full attention do so, once they hold a token."""
    for layer in getattr(cache, "layers", []):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            layer.__class__ = _AppendingLayer
