"""Short convolutions and recurrences through the kernels in recurrence.c, which compute in float32.

No state is kept for the backward pass, which computes them again. C checks nothing, so all shapes are checked here.
"""

from ctypes import Structure, byref, c_float, c_long, c_void_p
from typing import Any

import torch
from torch import Tensor

from tidemill.model.cpu import kernels
from tidemill.model.recurrent.segments import Segments, StateStore, Steps

# As in recurrence.c.
_COLUMNS, _CHUNK = 32, 16
_SIZES = "segments forks heads group depth width decays query_stride key_stride value_stride is_delta"


class _Batch(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("query", "key", "value", "rate", "decay", "error", "all")),
        *((name, c_long) for name in _SIZES.split()),
        ("epsilon", c_float),
    )


def convolve(
    layout: Segments | Steps, store: StateStore | None, inputs: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """`inputs` and the result are [rows, channels], and `weight` is [channels, taps]."""
    (channels, taps), dtype = weight.shape, inputs.dtype
    inputs, weight = _rows(inputs), weight.T.float().contiguous()
    bias = inputs.new_zeros(channels) if bias is None else bias.float().contiguous()
    assert inputs.shape == (layout.rows, channels) and bias.shape == (channels,)
    if torch.is_grad_enabled():
        assert not store
        return _Convolution.apply(layout, inputs, weight, bias).to(dtype)
    return _convolve(layout, inputs, weight, bias, _stored(store, taps - 1, channels)).to(dtype)


def scan(
    layout: Segments | Steps,
    store: StateStore | None,
    query: Tensor,  # these five are as in `Tokens`
    key: Tensor,
    value: Tensor,
    rate: Tensor,
    log_decay: Tensor,
    *,
    epsilon: float | None,
) -> Tensor:
    """The delta rule, with `epsilon` under the root of the queries' and keys' lengths. With None, Mamba 2's."""
    (rows, heads, width), (_, key_heads, depth) = value.shape, key.shape
    decay = log_decay.float().exp().reshape(rows, heads, -1)
    assert query.shape == key.shape and len(key) == rows == layout.rows and not heads % key_heads
    assert rate.shape == (rows, heads) and decay.shape[2] in (1, depth)
    tensors = _rows(query), _rows(key), _rows(value), rate.float().contiguous(), decay.contiguous()
    if torch.is_grad_enabled():
        assert not store
        return _Scan.apply(layout, epsilon, *tensors).to(value.dtype)
    stored = _stored(store, heads, -(-width // _COLUMNS), depth, _COLUMNS)
    return _scan(layout, epsilon, *tensors, None, stored).to(value.dtype)


def _convolve(layout: Segments | Steps, inputs: Tensor, weight: Tensor, bias: Tensor, stored: Tensor | None) -> Tensor:
    (taps, channels), table = weight.shape, layout.table
    # A state may be read after its successor is known, so they are stored afterwards.
    output, last = inputs.new_empty(inputs.shape), inputs.new_empty(len(layout.targets), taps - 1, channels)
    _call("convolve", output, last, inputs, weight, bias, stored, table, len(table), channels, inputs.stride(0), taps)
    if stored is not None:
        stored.index_copy_(0, layout.targets, last)
    return output


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, layout: Segments, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(inputs, weight)
        context.table = layout.table
        return _convolve(layout, inputs, weight, bias, None)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), table, gradient = context.saved_tensors, context.table, gradient.contiguous()
        found = inputs.new_zeros(inputs.shape), torch.zeros_like(weight)
        sizes = len(table), weight.shape[1], inputs.stride(0), len(weight)
        _call("convolve_backward", *found, gradient, inputs, weight, table, *sizes)
        return None, *found, gradient.sum(0) if context.needs_input_grad[3] else None


def _scan(layout: Segments | Steps, epsilon: float | None, *tensors: Any) -> Tensor:
    """The tensors are those of a `_Batch`, and then the stored states."""
    *tensors_of_batch, stored = tensors
    key, value = tensors[1:3]
    assert stored is not None or not len(layout.targets)
    output = value.new_empty(value.shape)
    room = value.new_empty(torch.get_num_threads(), 1 + layout.forks, key.shape[2], _COLUMNS)
    _call("scan", output, stored, room, _batch(layout, epsilon, *tensors_of_batch))
    return output


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, layout: Segments, epsilon: float | None, *tensors: Tensor) -> Tensor:
        query, key, value, rate, decay = tensors
        context.save_for_backward(query, key, error := value.new_empty(value.shape), rate, decay)
        context.layout, context.epsilon = layout, epsilon
        return _scan(layout, epsilon, *tensors, error, None)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, error, rate, decay), layout = context.saved_tensors, context.layout
        (rows, key_heads, depth), heads = key.shape, error.shape[1]
        of_query, of_key = (key.new_zeros(rows, key_heads, heads // key_heads, depth) for _ in range(2))
        others = torch.empty_like(error), torch.zeros_like(rate), torch.zeros_like(decay)
        tensors = gradient.contiguous(), of_query, of_key, *others
        blocks = _CHUNK + 2 + 2 * layout.forks + max(segment.length for segment in layout.all) // _CHUNK
        room = key.new_empty(torch.get_num_threads(), blocks, depth, _COLUMNS)
        batch = _batch(layout, context.epsilon, query, key, error, rate, decay, error)
        _call("scan_backward", (c_void_p * len(tensors))(*map(Tensor.data_ptr, tensors)), room, batch, rows, blocks)
        return (
            None,
            None,
            *(each.sum(2) if heads > key_heads else each[:, :, 0] for each in (of_query, of_key)),
            *others,
        )


def _batch(layout: Segments | Steps, epsilon: float | None, *tensors: Any) -> Any:
    query, key, value, _, decay, _ = tensors
    (_, heads, width), (_, key_heads, depth) = value.shape, key.shape
    addresses = [None if each is None else each.data_ptr() for each in (*tensors, layout.table)]
    sizes = len(layout.table), layout.forks, heads, heads // key_heads, depth, width, decay.shape[2]
    strides = query.stride(0), key.stride(0), value.stride(0)
    return byref(_Batch(*addresses, *sizes, *strides, epsilon is not None, epsilon or 0))


def _stored(store: StateStore | None, *shape: int) -> Tensor | None:
    if store is None:
        return None
    stored = store(shape)
    assert stored.shape[1:] == shape and stored.is_cpu and stored.dtype is torch.float32 and stored.is_contiguous()
    return stored


def _rows(tensor: Tensor) -> Tensor:
    """In float32, and with each row in one piece."""
    assert tensor.is_cpu
    tensor = tensor.float()
    return tensor if tensor[0].is_contiguous() else tensor.contiguous()


def _call(name: str, *arguments: Any) -> None:
    def converted(value: Any) -> Any:
        return (
            c_void_p(value.data_ptr()) if isinstance(value, Tensor) else c_long(value) if type(value) is int else value
        )

    getattr(kernels._build().library, name)(*map(converted, arguments), c_long(torch.get_num_threads()))
