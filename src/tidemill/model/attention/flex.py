"""A trainer's micro-batch as one FlexAttention call for each layer, which gathers no keys and builds no dense mask.

The rows are a tree of prefixes in depth-first order. So a row is seen by itself and by those that follow it up to the
end of its subtree, and that end alone defines its mask.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from tidemill.model.attention.spans import Span

_BLOCK = 128


class FlexTree:
    """`spans` are as `pack` makes them: each path's slots are rows."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self.spans = spans
        self._rows = rows = sum(span.new for span in spans)
        ends, positions = np.zeros((2, rows + -rows % _BLOCK), dtype=np.int64)
        for span in spans:
            ends[span.path] = np.maximum(ends[span.path], span.path[-1] + 1)
            positions[span.path] = np.arange(len(span.path))
        self._ends, self._positions = torch.from_numpy(ends).to(device), torch.from_numpy(positions).to(device)
        self.positions = self._positions[:rows]
        self._masks: dict[int | None, BlockMask] = {}

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        scale: float,
        cap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """Query, key, value and the result are [1, heads, rows, dim]."""

        def capped(score: Tensor, *_: Tensor) -> Tensor:
            assert cap is not None
            return torch.tanh(score / cap) * cap

        if window not in self._masks:
            self._masks[window] = self.block_mask(window)
        kernel = _kernel(is_compiled=query.is_cuda)
        arguments = query, key, value, capped if cap else None, self._masks[window], scale
        if sinks is None:
            return kernel(*arguments, enable_gqa=True)
        output, aux = kernel(*arguments, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return output * (aux.lse - sinks[:, None]).sigmoid()[..., None].to(output.dtype)

    def block_mask(self, window: int | None) -> BlockMask:
        ends, positions = self._ends, self._positions

        def is_visible(batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
            is_ancestor = (key <= row) & (row < ends[key])
            return is_ancestor if window is None else is_ancestor & (positions[row] - positions[key] < window)

        # [blocks of rows, blocks of keys]: whether some pair is visible, and whether all are
        starts, by_block = torch.arange(0, len(ends), _BLOCK, device=ends.device), ends.view(-1, _BLOCK)
        some = (starts <= starts[:, None]) & (starts[:, None] < by_block.amax(1))
        every = (starts < starts[:, None]) & (starts[:, None] + _BLOCK <= by_block.amin(1))
        if window is not None:
            block_positions = positions.view(-1, _BLOCK)
            some &= block_positions.amin(1)[:, None] - block_positions.amax(1) < window
            every &= block_positions.amax(1)[:, None] - block_positions.amin(1) < window
        lengths = (self._rows, self._rows)
        return BlockMask.from_kv_blocks(
            *_as_block_lists(some & ~every), *_as_block_lists(every), _BLOCK, is_visible, lengths
        )


def _as_block_lists(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """For each block of rows, how many blocks of keys are chosen, and an order that has those first."""
    flags = chosen[None, None].int()
    return flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()


@cache
def _kernel(is_compiled: bool) -> Callable[..., Any]:
    return torch.compile(flex_attention) if is_compiled else flex_attention
