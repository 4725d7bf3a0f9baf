"""Attention of a packed batch through our kernel, which needs no mask and reads the keys in place."""

import math
from ctypes import Structure
from dataclasses import dataclass

import torch
from torch import Tensor

from tidemill.model.attention.layout import Layout
from tidemill.model.cpu.kernels import call, contiguous, fields

# A tile's rows times the heads that share a key head. Its copies are on a thread's stack, so their width is limited.
_QUERIES = 96
_MOST_TILE_ELEMENTS = 2**16
_MOST_PARTS = 8


class _Arguments(Structure):
    _fields_ = (
        *fields(
            "query keys values output lse paths tiles", "tile_count rows slots kv_heads group dim value_dim window"
        ),
        *fields(floats="scale cap"),
        *fields(longs="are_siblings"),
    )


def suits(query: Tensor, values: Tensor) -> bool:
    queries = max(_QUERIES, query.shape[1] // values.shape[1])
    return query.is_cpu and queries * max(query.shape[2], values.shape[2]) <= _MOST_TILE_ELEMENTS


@dataclass(frozen=True)
class CpuAttention:
    """Its methods are those of `tiled.BlockAttention`."""

    layout: Layout
    window: int | None
    scale: float
    cap: float | None

    def forward(self, query: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        output = query.new_empty(*query.shape[:2], values.shape[2])
        lse = query.new_empty(query.shape[1], len(query), dtype=torch.float32)
        self._call("tiled_attention", [query, keys, values, output], lse)
        return output, lse

    def backward(
        self, gradient: Tensor, query: Tensor, keys: Tensor, values: Tensor, output: Tensor, lse: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        assert gradient.shape == output.shape
        threads, (gradient,) = torch.get_num_threads(), contiguous(query.dtype, gradient)
        parts = min(_MOST_PARTS, threads // math.gcd(threads, keys.shape[1]))
        of_query = query.new_empty(query.shape)
        of_states = [each.new_zeros(parts, *each.shape, dtype=torch.float32) for each in (keys, values)]
        self._call(
            "tiled_attention_backward", [query, keys, values, output], lse, gradient, of_query, *of_states, parts
        )
        of_keys, of_values = (each[0] if parts == 1 else each.sum(0) for each in of_states)
        return of_query, of_keys, of_values

    def _call(self, name: str, states: list[Tensor], lse: Tensor, *others: Tensor | int) -> None:
        query, keys, values, output = states = contiguous(states[0].dtype, *states)
        (rows, heads, dim), (slots, kv_heads, value_dim) = query.shape, values.shape
        assert (
            keys.shape == (slots, kv_heads, dim) and output.shape == (rows, heads, value_dim) and not heads % kv_heads
        )
        assert rows == len(self.layout.positions) and slots > self.layout.last_slot and lse.shape == (heads, rows)
        tiles = self.layout.row_ranges(max(1, _QUERIES * kv_heads // heads))
        tensors = *states, *contiguous(torch.float32, lse), *contiguous(torch.int64, self.layout.paths, tiles)
        sizes = len(tiles), rows, slots, kv_heads, heads // kv_heads, dim, value_dim, min(self.window or slots, slots)
        arguments = _Arguments(*map(Tensor.data_ptr, tensors), *sizes, self.scale, self.cap or 0)
        call(name, query.dtype, arguments, *others)
