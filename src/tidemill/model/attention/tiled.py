"""Attention of all a layout's rows, tile by tile.

Only its inputs, its output and a number for each row and head are kept for the backward pass, which gathers each
block's keys again. So a prefix is held once, however many branches read it.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tidemill.model.attention.kernels import Gradients, Kernel, VarlenFlash, choose_kernel
from tidemill.model.attention.layout import Layout
from tidemill.model.attention.tiling import Block, Tile
from tidemill.model.cpu.tiled_attention import CpuAttention, suits


def tiled_attention(
    layout: Layout,
    query: Tensor,  # [rows, heads, dim], as is the result
    keys: Tensor,  # [slots, kv_heads, dim]
    values: Tensor,
    window: int | None,
    scale: float,
    cap: float | None,
    sinks: Tensor | None,  # [heads]: the score of a key that every row sees, and whose value is 0
) -> Tensor:
    if layout.uses_kernel and suits(query, values):
        states = (each.contiguous() for each in (query, keys, values))  # once, for both passes
        return _Attention.apply(*states, sinks, CpuAttention(layout, window, scale, cap))
    kernel = choose_kernel(query, scale, cap, window)
    tiles = layout.varlen_tiles if isinstance(kernel, VarlenFlash) else layout.tiles(window, query.dtype)
    return _Attention.apply(query, keys, values, sinks, BlockAttention(tiles, kernel))


@dataclass(frozen=True)
class BlockAttention:
    """Through one of torch's kernels, a block of keys at a time."""

    tiles: list[Tile]
    kernel: Kernel

    def forward(self, query: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the log-sum-exp of the scores, [heads, rows]."""

        def attend(rows: slice, block: Block) -> tuple[Tensor, Tensor]:
            states = _alike(query[rows], _taken(keys, block.slots), _taken(values, block.slots))
            return self.kernel.forward(states[0], states[1], states[2], block)

        output = query.new_empty(*query.shape[:2], values.shape[2])
        lse = query.new_empty(query.shape[1], len(query), dtype=torch.float32)
        for rows, blocks in self.tiles:
            own, own_lse = attend(rows, blocks[0])
            for other, other_lse in (attend(rows, block) for block in blocks[1:]):
                own = own.float().lerp(other.float(), (other_lse - own_lse).sigmoid().T[..., None])
                own_lse = own_lse.logaddexp(other_lse)
            output[rows], lse[:, rows] = own[..., : values.shape[2]], own_lse
        return output, lse

    def backward(
        self, gradient: Tensor, query: Tensor, keys: Tensor, values: Tensor, output: Tensor, lse: Tensor
    ) -> Gradients:
        of_query = query.new_zeros(query.shape)
        of_keys, of_values = (each.new_zeros(each.shape, dtype=torch.float32) for each in (keys, values))
        for rows, blocks in self.tiles:
            for block in blocks:
                states = gradient[rows], query[rows], _taken(keys, block.slots), _taken(values, block.slots)
                own = self.kernel.backward(*_alike(*states, output[rows]), lse[:, rows], block)  # type: ignore[call-arg]
                _add(of_query, rows, own[0])
                _add(of_keys, block.slots, own[1])
                _add(of_values, block.slots, own[2])
        return of_query, of_keys, of_values


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        sinks: Tensor | None,
        attention: BlockAttention | CpuAttention,
    ) -> Tensor:
        output, lse = attention.forward(query, keys, values)
        if sinks is not None:
            output *= (lse - sinks[:, None]).sigmoid().T[..., None]
            lse = lse.logaddexp(sinks[:, None].float())
        context.save_for_backward(query, keys, values, sinks, output, lse)
        context.attention = attention
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, keys, values, sinks, output, lse = context.saved_tensors
        of_sinks = None
        if sinks is not None and context.needs_input_grad[3]:
            of_sinks = -((sinks[:, None] - lse).exp() * (gradient * output).sum(-1, dtype=torch.float32).T).sum(1)
        return *context.attention.backward(gradient, query, keys, values, output, lse), of_sinks, None


def _taken(states: Tensor, slots: Tensor | slice) -> Tensor:
    return states[slots] if isinstance(slots, slice) else states.index_select(0, slots)


def _add(total: Tensor, where: Tensor | slice, part: Tensor) -> None:
    part = part[..., : total.shape[2]]
    if isinstance(where, slice):
        total[where].add_(part)
    else:
        total.index_add_(0, where, part.to(total.dtype))


def _alike(*states: Tensor) -> list[Any]:
    """Kernels take heads of one width, which those of latent attention are not, and each head in one piece."""
    width = max(each.shape[2] for each in states)
    padded = (each if each.shape[2] == width else F.pad(each, (0, width - each.shape[2])) for each in states)
    return [each if each.stride(2) == 1 else each.contiguous() for each in padded]
