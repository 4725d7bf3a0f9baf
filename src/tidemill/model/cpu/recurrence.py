"""Short convolutions and recurrences through our kernels, which take them in float32 whatever the model's type.

No state is kept for the backward pass, which computes them again. C checks nothing, so all shapes are checked here.
"""

from ctypes import Structure
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tidemill.model.cpu import kernels
from tidemill.model.recurrent.rules import Tokens
from tidemill.model.recurrent.segments import Segments, StateStore, Steps

# As in scan.c.
_COLUMNS, _CHUNK = 32, 8
_SHARES = 8


class _Taps(Structure):
    _fields_ = kernels.fields("input weight bias stored all", "segments channels stride taps has_silu")


class _Batch(Structure):
    _fields_ = kernels.fields(
        "query key value rate decay slope error all",
        "segments forks heads group depth width decays query_stride key_stride value_stride is_delta",
        "epsilon",
    )


def convolve(
    layout: Segments | Steps,
    store: StateStore | None,
    inputs: Tensor,  # [rows, channels], as is the result
    weight: Tensor,  # [channels, taps]
    bias: Tensor | None,
    has_silu: bool,
) -> Tensor:
    channels, taps = weight.shape
    assert inputs.shape == (layout.rows, channels) and (bias is None or bias.shape == (channels,))
    tensors = _rows(inputs), weight.T.float().contiguous(), None if bias is None else bias.float().contiguous()
    if torch.is_grad_enabled():
        assert not store
        return _Convolution.apply(layout, has_silu, *tensors).to(inputs.dtype)
    return _convolve(layout, has_silu, *tensors, _stored(store, taps - 1, channels)).to(inputs.dtype)


def _convolve(layout: Segments | Steps, has_silu: bool, *tensors: Any) -> Tensor:
    inputs, weight, _, stored = tensors
    assert stored is not None or not len(layout.targets)
    # A state may be read after its successor is known, so they are stored afterwards.
    output, last = (
        inputs.new_empty(inputs.shape),
        inputs.new_empty(len(layout.targets), len(weight) - 1, weight.shape[1]),
    )
    kernels.call("convolve", torch.float32, output, last, _taps(layout, has_silu, *tensors))
    if stored is not None:
        stored.index_copy_(0, layout.targets, last)
    return output


def _taps(layout: Segments | Steps, has_silu: bool, *tensors: Any) -> _Taps:
    (taps, channels), table = tensors[1].shape, layout.table
    return _Taps(*_addresses(*tensors, table), table.shape[0], channels, tensors[0].stride(0), taps, has_silu)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, layout: Segments, has_silu: bool, *tensors: Tensor | None) -> Tensor:
        context.save_for_backward(*tensors)
        context.constants = layout, has_silu
        return _convolve(layout, has_silu, *tensors, None)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, bias = context.saved_tensors
        of_inputs, of_weight = inputs.new_zeros(inputs.shape), weight.new_zeros(len(weight) + 1, weight.shape[1])
        taps = _taps(*context.constants, inputs, weight, bias, None)
        kernels.call("convolve_backward", torch.float32, of_inputs, of_weight, gradient.contiguous(), taps)
        return None, None, of_inputs, of_weight[:-1], None if bias is None else of_weight[-1]


class _Rule(NamedTuple):
    layout: Segments | Steps
    epsilon: float | None
    has_slope: bool


def scan(
    layout: Segments | Steps,
    store: StateStore | None,
    tokens: Tokens,
    *,
    epsilon: float | None = None,
    slope: Tensor | None = None,
) -> Tensor:
    """Mamba 2's rule. With the `epsilon` of the keys' lengths it is the delta rule, and with a `slope`, Mamba's."""
    query, key, value, rate, log_decay = tokens
    (rows, heads, width), (_, key_heads, depth) = value.shape, key.shape
    blocks = -(-width // _COLUMNS)
    assert query.shape == key.shape and key.shape[0] == rows == layout.rows and not heads % key_heads
    if slope is None:
        decay = log_decay.float().exp().reshape(rows, heads, -1)
        assert rate.shape == (rows, heads) and decay.shape[2] in (1, depth)
    else:
        decay = F.pad(slope.float(), (0, -width % _COLUMNS)).reshape(depth, blocks, _COLUMNS).transpose(0, 1)
        assert rate.shape == (rows, 1, width) and heads == 1 and epsilon is None
    rule = _Rule(layout, epsilon, slope is not None)
    tensors = _rows(query), _rows(key), _rows(value), rate.float().contiguous(), decay.contiguous()
    if torch.is_grad_enabled():
        assert not store
        return _Scan.apply(rule, *tensors).to(value.dtype)
    return _scan(rule, tensors, None, _stored(store, heads, blocks, depth, _COLUMNS)).to(value.dtype)


def _scan(rule: _Rule, tensors: tuple[Tensor, ...], error: Tensor | None, stored: Tensor | None) -> Tensor:
    key, value = tensors[1:3]
    assert stored is not None or not len(rule.layout.targets)
    output = value.new_empty(value.shape)
    room = value.new_empty(torch.get_num_threads(), 1 + rule.layout.forks, key.shape[2], _COLUMNS)
    kernels.call("scan", torch.float32, output, stored, room, _batch(rule, *tensors, error))
    return output


def _batch(rule: _Rule, *tensors: Any) -> _Batch:
    query, key, value, rate, decay, error = tensors
    (_, heads, width), (_, key_heads, depth), table = value.shape, key.shape, rule.layout.table
    addresses = _addresses(query, key, value, rate, decay, decay if rule.has_slope else None, error, table)
    decays = 0 if rule.has_slope else decay.shape[2]
    sizes = table.shape[0], rule.layout.forks, heads, heads // key_heads, depth, width, decays
    strides = query.stride(0), key.stride(0), value.stride(0)
    return _Batch(*addresses, *sizes, *strides, rule.epsilon is not None, rule.epsilon or 0)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rule: _Rule, *tensors: Tensor) -> Tensor:
        query, key, value, rate, decay = tensors
        context.save_for_backward(query, key, error := value.new_empty(value.shape), rate, decay)
        context.rule = rule
        return _scan(rule, tensors, error, None)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, error, rate, decay), rule = context.saved_tensors, context.rule
        (rows, key_heads, depth), heads, shares = key.shape, error.shape[1], _SHARES if rule.has_slope else 1
        of_query, of_key = (key.new_zeros(shares, rows, key_heads, heads // key_heads, depth) for _ in range(2))
        others = torch.empty_like(error), torch.zeros_like(rate), torch.zeros_like(decay)
        gradient = gradient.contiguous()
        addresses = torch.tensor(_addresses(gradient, of_query, of_key, *others))
        blocks = _CHUNK + 2 + 2 * rule.layout.forks + max(segment.length for segment in rule.layout.all) // _CHUNK
        room = key.new_empty(torch.get_num_threads(), blocks, depth, _COLUMNS)
        kernels.call(
            "scan_backward",
            torch.float32,
            addresses,
            room,
            _batch(rule, query, key, error, rate, decay, error),
            rows,
            blocks,
            shares,
        )
        is_whole = of_key.numel() == key.numel()
        return None, *(each.view(key.shape) if is_whole else each.sum((0, 3)) for each in (of_query, of_key)), *others


def _stored(store: StateStore | None, *shape: int) -> Tensor | None:
    if store is None:
        return None
    stored = store(shape)
    assert stored.shape[1:] == shape and kernels.contiguous(torch.float32, stored)[0] is stored
    return stored


def _rows(tensor: Tensor) -> Tensor:
    """In float32, and with each row in one piece."""
    assert tensor.is_cpu
    tensor, strides = tensor.float(), (*tensor.shape[2:], 1)
    return tensor if tensor.stride()[1:] == strides else tensor.contiguous()


def _addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if each is None else each.data_ptr() for each in tensors]
