"""A decode step of a Llama-like model in one call of C, so that no Python runs between its layers.

The kernel reads the model's own parameters, so it follows every update. It must know all of them.
"""

from collections.abc import Mapping
from ctypes import Array, Structure, addressof, c_void_p
from typing import Any

import torch
from torch import Tensor, nn

from tidemill.model.attention.layout import PathTable
from tidemill.model.cpu.kernels import call, contiguous, fields
from tidemill.model.loading.layers import RMSNorm

_MOST_RANK = 512  # an adapter's inner states are on the stack
_MOST_ROWS = 256


class _Linear(Structure):
    _fields_ = fields("weight bias lora_a lora_b", "width rank", "scale")


class _Norm(Structure):
    _fields_ = fields("weight", floats="epsilon")


class _Layer(Structure):
    _fields_ = (("linears", _Linear * 7), ("norms", _Norm * 4), *fields(longs="window rotates", floats="scale"))


class _Step(Structure):
    _fields_ = (
        *fields("hidden"),
        ("rooms", c_void_p * 4),
        *fields("cache cos sin table columns", "rows width table_width dim threads"),
    )


class Unsuited(Exception):
    """The message says why, as a clause."""


class DecodeStep:
    """Of a base model, whose layers look back as far as `windows` says. Raises `Unsuited` if it can't serve it."""

    def __init__(
        self, model: Any, dtype: torch.dtype, norms: Mapping[nn.Module, RMSNorm], windows: list[int | None]
    ) -> None:
        self._model, self._dtype, self._norms, self._windows = model, dtype, norms, windows
        attention = model.layers[0].self_attn
        self._slot_shape = attention.k_proj.out_features // attention.head_dim, attention.head_dim
        self._widest = max(max(each.weight.shape) for each in model.layers.modules() if type(each) is nn.Linear)
        self._describe()
        known = set(self._parameters)
        if unknown := [name for name, each in model.layers.named_parameters() if each not in known]:
            raise Unsuited(f"it doesn't know the parameter {unknown[0]}")

    def __call__(self, tokens: Tensor, layout: PathTable, cache: list[Tensor]) -> Tensor:
        """The final hidden states. `cache` has each layer's keys and then its values, whose new slots are filled."""
        if self._addresses != [*map(Tensor.data_ptr, self._parameters)]:
            self._describe()
        shape = len(cache[0]), *self._slot_shape
        assert len(cache) == 2 * len(self._layers) and layout.columns.numel() == len(layout.table) == len(tokens)
        assert all(each.shape == shape and each.dtype is self._dtype and each.is_contiguous() for each in cache)
        addresses = (c_void_p * len(cache))(*map(Tensor.data_ptr, cache))
        (hidden,) = contiguous(self._dtype, self._model.embed_tokens(tokens))
        cos, sin = contiguous(
            self._dtype, *(each[0] for each in self._model.rotary_emb(hidden, layout.positions[None]))
        )
        assert cos.shape == sin.shape == (len(tokens), shape[2])
        whole = hidden, cos, sin, *contiguous(torch.int64, layout.table, layout.columns)
        for own, *others in zip(*(each.split(_MOST_ROWS) for each in whole), strict=True):
            rooms = own.new_empty(4, len(own) * self._widest)
            pointers = (
                own.data_ptr(),
                (*map(Tensor.data_ptr, rooms),),
                addressof(addresses),
                *map(Tensor.data_ptr, others),
            )
            step = _Step(*pointers, *own.shape, layout.table.shape[1], shape[2])
            call("decode_step", self._dtype, step, self._layers, len(self._layers))
        return self._model.norm(hidden)

    def _describe(self) -> None:
        self._parameters: list[Tensor] = []
        layers = [self._layer(*each) for each in zip(self._model.layers, self._windows, strict=True)]
        self._layers: Array[_Layer] = (_Layer * len(layers))(*layers)
        self._addresses = [*map(Tensor.data_ptr, self._parameters)]

    def _layer(self, layer: Any, window: int | None) -> _Layer:
        attention, mlp = layer.self_attn, layer.mlp
        linears = [getattr(attention, f"{name}_proj") for name in "qkvo"] + [mlp.gate_proj, mlp.up_proj, mlp.down_proj]
        inner = [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
        norms = [layer.input_layernorm, *inner, layer.post_attention_layernorm]
        rotates = bool(getattr(attention, "use_rope", True))
        return _Layer(
            (*map(self._linear, linears),), (*map(self._norm, norms),), window or 0, rotates, attention.scaling
        )

    def _linear(self, layer: Any) -> _Linear:
        base = getattr(layer, "base_layer", layer)
        own = _Linear(self._address(base.weight), self._address(base.bias), width=base.out_features)
        if base is not layer:
            if not _is_plain_lora(layer):
                raise Unsuited(f"it takes no adapter but plain LoRA of rank {_MOST_RANK} at most")
            own.lora_a, own.lora_b = (self._address(each["default"].weight) for each in (layer.lora_A, layer.lora_B))
            own.rank, own.scale = layer.r["default"], layer.scaling["default"]
        return own

    def _norm(self, layer: Any) -> _Norm:
        known = self._norms.get(layer)
        return _Norm(self._address(layer.weight), known.epsilon) if known and not known.offset else _Norm()

    def _address(self, parameter: Tensor | None) -> int | None:
        if parameter is None:
            return None
        if parameter.dtype is not self._dtype or not parameter.is_contiguous():
            raise Unsuited("the model's parameters are not all contiguous and of one type")
        self._parameters.append(parameter)
        return parameter.data_ptr()


def _is_plain_lora(layer: Any) -> bool:
    from peft.tuners.lora import Linear

    is_one = type(layer) is Linear and list(layer.lora_A) == ["default"]
    return is_one and not layer.lora_variant and layer.r["default"] <= _MOST_RANK
