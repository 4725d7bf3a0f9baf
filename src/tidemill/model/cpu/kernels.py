"""The kernels in `csrc`, as functions of tensors on the CPU. They track no gradient.

A kernel's tensors are all in float32 or all in bfloat16. C checks nothing, so every shape and type is checked here.
"""

from ctypes import Structure, byref, c_float, c_long, c_void_p
from typing import Any

import torch
from torch import Tensor

from tidemill.model.cpu.build import build

_NORM_PARTS = 16
_WIDEST_VECTOR = 16


def call(name: str, dtype: torch.dtype, *arguments: Any) -> None:
    """Tensors, structures and None are passed as pointers, whole numbers as longs, and the number of threads last."""
    converted = [_CONVERSIONS.get(type(each), _address)(each) for each in arguments]
    getattr(build(dtype).library, name)(*converted, c_long(torch.get_num_threads()))


def fields(pointers: str = "", longs: str = "", floats: str = "") -> list[tuple[str, Any]]:
    """Those of a C structure, from their names."""
    kinds = (pointers, c_void_p), (longs, c_long), (floats, c_float)
    return [(name, kind) for names, kind in kinds for name in names.split()]


def _address(value: Tensor | Structure) -> Any:
    return c_void_p(value.data_ptr()) if isinstance(value, Tensor) else byref(value)


_CONVERSIONS: dict[type, Any] = {int: c_long, bool: c_long, float: c_float, type(None): c_void_p}


def contiguous(dtype: torch.dtype, *tensors: Tensor) -> list[Tensor]:
    assert all(each.is_cpu and each.dtype is dtype for each in tensors)
    return [each.contiguous() for each in tensors]


def thin_product(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`, for an input of few rows."""
    (width, depth), (*leading, input_depth) = weight.shape, input.shape
    assert input_depth == depth > 0 and (bias is None or bias.shape == (width,))
    output, bias = input.new_empty((*leading, width)), None if bias is None else contiguous(input.dtype, bias)[0]
    if rows := input.numel() // depth:
        call("thin_product", input.dtype, output, *contiguous(input.dtype, input, weight), bias, rows, depth, width)
    return output


def product(left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
    """`left @ right` in float32, which is added to `total` if there is one."""
    (rows, depth), (right_depth, columns) = left.shape, right.shape
    output = left.new_empty(rows, columns) if total is None else total
    assert right_depth == depth and output.shape == (rows, columns) and contiguous(torch.float32, output)[0] is output
    if not (rows and depth and columns):
        return output.zero_() if total is None else total
    transposed = [not each.is_contiguous() and each.T.is_contiguous() for each in (left, right)]
    factors = contiguous(torch.float32, left.T if transposed[0] else left, right.T if transposed[1] else right)
    call("product", torch.float32, output, *factors, rows, depth, columns, *transposed, total is not None)
    return output


def path_attention(
    query: Tensor,  # [rows, heads, dim]
    keys: Tensor,  # [slots, kv_heads, dim]
    values: Tensor,  # [slots, kv_heads, value_dim]
    table: Tensor,  # as in a `PathTable`; every entry must be an index into `keys`
    columns: Tensor,
    window: int | None,
    scale: float,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """[rows, heads, value_dim]"""
    (rows, heads, dim), (slots, kv_heads, value_dim), (table_rows, width) = query.shape, values.shape, table.shape
    assert keys.shape == (slots, kv_heads, dim) and not heads % kv_heads and columns.numel() == table_rows == rows
    output, sinks = query.new_empty(rows, heads, value_dim), None if sinks is None else sinks.float().contiguous()
    assert sinks is None or sinks.shape == (heads,)
    tensors = *contiguous(query.dtype, query, keys, values), sinks, *contiguous(torch.int64, table, columns)
    sizes = rows, width, kv_heads, heads // kv_heads, dim, value_dim, window or width
    call("path_attention", query.dtype, output, *tensors, *sizes, float(scale), float(cap or 0))
    return output


def rms_norm(input: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    """The result is scaled by `offset + weight`."""
    (width,), output = weight.shape, input.new_empty(input.shape)
    assert input.shape[-1] == width
    tensors = contiguous(input.dtype, input, weight)
    call("rms_norm", input.dtype, output, *tensors, input.numel() // width, width, float(epsilon), float(offset))
    return output


def rms_norm_backward(
    gradient: Tensor, input: Tensor, weight: Tensor, epsilon: float, offset: float
) -> tuple[Tensor, Tensor]:
    """The gradients of the input and of the weight."""
    (width,), of_input = weight.shape, input.new_empty(input.shape)
    assert input.shape[-1] == width and gradient.shape == input.shape
    parts = torch.zeros(_NORM_PARTS, width + _WIDEST_VECTOR, dtype=torch.float32)
    tensors = of_input, parts, *contiguous(input.dtype, gradient, input, weight)
    sizes = input.numel() // width, width, *parts.shape
    call("rms_norm_backward", input.dtype, *tensors, *sizes, float(epsilon), float(offset))
    return of_input, parts.sum(0)[:width].to(weight.dtype)


def rotate(states: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
    """The rotary embedding of [rows, heads, dim] by angles of [rows, dim], or in the `direction` -1 its gradient."""
    (rows, heads, dim), output = states.shape, states.new_empty(states.shape)
    assert cos.shape == sin.shape == (rows, dim) and not dim % 2
    call(
        "rotate", states.dtype, output, *contiguous(states.dtype, states, cos, sin), rows, heads, dim, float(direction)
    )
    return output


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`"""
    assert gate.shape == up.shape
    call("swiglu", gate.dtype, output := gate.new_empty(gate.shape), *contiguous(gate.dtype, gate, up), gate.numel())
    return output


def swiglu_backward(gradient: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    assert gradient.shape == gate.shape == up.shape
    gradients = gate.new_empty(gate.shape), gate.new_empty(gate.shape)
    call("swiglu_backward", gate.dtype, *gradients, *contiguous(gate.dtype, gradient, gate, up), gate.numel())
    return gradients


def exponentiate(logits: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn float32 logits into `exp(logit - the row's largest)`, in place. The kernels of either `dtype` do so.

    Returns [3, rows]: that largest, the row's sum, and the entropy of its softmax.
    """
    assert contiguous(torch.float32, logits)[0] is logits and logits.ndim == 2
    call("exponentiate", dtype, logits, statistics := logits.new_empty(3, len(logits)), *logits.shape)
    return statistics
