"""A decode step's attention on CUDA, which reads each key where it is in the cache. It needs Triton.

Each path is cut into as many parts as keep the GPU busy, and the parts' results are joined by their log-sum-exps.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_PROGRAMS = 1024
_SHORTEST_PART = 512
# Triton's matrix products take no shorter side.
_SHORTEST_SIDE = 16


def paged_attention(
    query: Tensor,  # [rows, heads, dim], as is the result
    keys: Tensor,  # [slots, kv_heads, dim]
    values: Tensor,
    table: Tensor,  # as in a `PathTable`
    columns: Tensor,
    window: int | None,
    scale: float,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    (rows, heads, dim), (_, kv_heads, value_dim), width = query.shape, values.shape, table.shape[1]
    parts = max(1, min(_PROGRAMS // (rows * kv_heads), min(width, window or width) // _SHORTEST_PART))
    outputs = query.new_empty(parts, rows, heads, value_dim, dtype=torch.float32)
    lses = query.new_empty(parts, rows, heads, 1, dtype=torch.float32)
    sizes = heads // kv_heads, dim, value_dim
    padded = [max(_SHORTEST_SIDE, triton.next_power_of_2(size)) for size in sizes]
    step = 64 if max(padded) * keys.element_size() <= 256 else _SHORTEST_SIDE  # within a GPU's shared memory
    tensors = [each.contiguous() for each in (query, keys, values, table, columns)]
    _attend[rows, kv_heads, parts](
        *tensors, outputs, lses, width, window or width, scale, cap or 0, *sizes, *padded, step
    )
    if sinks is not None:
        lses = torch.cat([lses, sinks.float().expand(1, rows, -1)[..., None]])
    return (outputs[0] if len(lses) == 1 else (outputs * lses.softmax(0)[:parts]).sum(0)).to(query.dtype)


@triton.jit(do_not_specialize=["width", "window"])  # type: ignore[untyped-decorator]
def _attend(  # type: ignore[no-untyped-def]
    query,
    keys,
    values,
    table,
    columns,
    outputs,
    lses,
    width,
    window,
    scale,
    cap: tl.constexpr,
    group: tl.constexpr,
    dim: tl.constexpr,
    value_dim: tl.constexpr,
    padded_group: tl.constexpr,
    padded_dim: tl.constexpr,
    padded_value_dim: tl.constexpr,
    step: tl.constexpr,
):
    """One part of one row's path, for the heads that share one key head."""
    row, kv_head, part = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    rows, kv_heads, parts = tl.num_programs(0), tl.num_programs(1), tl.num_programs(2)
    length = tl.load(columns + row) + 1
    first = tl.maximum(0, length - window)
    share = tl.cdiv(length - first, parts)
    start = first + part * share
    end = tl.minimum(length, start + share)

    members, along, along_value = tl.arange(0, padded_group), tl.arange(0, padded_dim), tl.arange(0, padded_value_dim)
    heads, is_head = (row * kv_heads + kv_head) * group + members, members < group
    own = tl.load(query + heads[:, None] * dim + along, is_head[:, None] & (along < dim), 0.0)
    highest = tl.full([padded_group], -float("inf"), tl.float32)
    total = tl.zeros([padded_group], tl.float32)
    output = tl.zeros([padded_group, padded_value_dim], tl.float32)
    for at in range(start, end, step):
        is_key = at + tl.arange(0, step) < end
        slots = tl.load(table + row * width + at + tl.arange(0, step), is_key, 0) * kv_heads + kv_head
        some_keys = tl.load(keys + slots[:, None] * dim + along, is_key[:, None] & (along < dim), 0.0)
        scores = tl.dot(own, tl.trans(some_keys), input_precision="ieee") * scale
        if cap > 0:
            scores = (2 * tl.sigmoid(scores * (2 / cap)) - 1) * cap  # tanh
        scores = tl.where(is_key, scores, -float("inf"))
        raised = tl.maximum(highest, tl.max(scores, 1))
        weights, kept = tl.exp(scores - raised[:, None]), tl.exp(highest - raised)
        is_value = is_key[:, None] & (along_value < value_dim)
        some_values = tl.load(values + slots[:, None] * value_dim + along_value, is_value, 0.0)
        output = output * kept[:, None] + tl.dot(weights.to(some_values.dtype), some_values, input_precision="ieee")
        highest, total = raised, total * kept + tl.sum(weights, 1)

    total = tl.maximum(total, 1.0)  # it is less only in an empty part
    places = part.to(tl.int64) * rows * kv_heads * group + heads
    is_output = is_head[:, None] & (along_value < value_dim)
    tl.store(outputs + places[:, None] * value_dim + along_value, output / total[:, None], is_output)
    tl.store(lses + places, highest + tl.log(total), is_head)
