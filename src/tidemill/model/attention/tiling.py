"""Cutting a batch's rows into tiles, and each tile's keys into blocks: one call of an attention kernel each.

A tile's blocks together hold every key that one of its rows can see, once. No mask grows with the sequences' length: a
long span attends to its prefix with none and to itself causally, and short spans share a tile whose mask covers only
the keys in which they differ.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tidemill.model.attention.spans import Indices, Span, common_length

# The most rows under one mask, and what starting another tile costs, in query-key pairs.
_MASKED_ROWS = 256
_TILE_COST = {"cpu": 16_384}
_TILE_COST_ON_ACCELERATORS = 262_144
# Fewer keys than this are not worth a block of their own.
_UNMASKED_KEYS = 1024
GATHERED_KEYS = 32_768
"""The most keys of a variable-length block, unless one path has more."""


class Boundaries(NamedTuple):
    """Where each sequence of a variable-length block starts and ends, among its rows and among its keys."""

    rows: Tensor
    keys: Tensor
    most_rows: int
    most_keys: int


class Block(NamedTuple):
    """Some keys of a tile. Each row sees all of them, unless another field is set."""

    slots: Tensor | slice
    mask: Tensor | None = None
    """Additive, [rows, keys]."""
    is_causal: bool = False
    """The last keys of each sequence are its rows' own."""
    boundaries: Boundaries | None = None


class Tile(NamedTuple):
    rows: slice
    blocks: list[Block]


def dense_tiles(spans: Sequence[Span], window: int | None, dtype: torch.dtype, device: torch.device) -> list[Tile]:
    pieces = [piece for span in spans for piece in _within_window(span, window)]
    groups = list(_neighbours(pieces, _TILE_COST.get(device.type, _TILE_COST_ON_ACCELERATORS)))
    return _numbered(groups, [_blocks(group, window, dtype, device) for group in groups])


def varlen_tiles(spans: Sequence[Span], device: torch.device) -> list[Tile]:
    groups: list[list[Span]] = []
    keys = GATHERED_KEYS
    for span in (span for span in spans if span.new):
        if (keys := keys + len(span.path)) > GATHERED_KEYS:
            groups.append([])
            keys = len(span.path)
        groups[-1].append(span)

    def block(group: list[Span]) -> Block:
        counts = [span.new for span in group], [len(span.path) for span in group]
        rows, keys = torch.tensor([[0, *accumulate(each)] for each in counts], dtype=torch.int32, device=device)
        slots = _slots(np.concatenate([span.path for span in group]), device)
        return Block(slots, is_causal=True, boundaries=Boundaries(rows, keys, *map(max, counts)))

    return _numbered(groups, [[block(group)] for group in groups])


def additive_mask(masked: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(masked, dtype=dtype).masked_fill_(masked, -torch.inf)


def _numbered(groups: list[list[Span]], blocks: list[list[Block]]) -> list[Tile]:
    starts = [0, *accumulate(sum(span.new for span in group) for group in groups)]
    return [Tile(slice(starts[number], starts[number + 1]), own) for number, own in enumerate(blocks)]


def _within_window(span: Span, window: int | None) -> list[Span]:
    """A span that outgrows the window takes a mask, so it is cut up."""
    rows = _MASKED_ROWS if window and len(span.path) > window else max(1, span.new)
    starts = range(span.start, len(span.path), rows)
    return [Span(span.path[: start + rows], min(rows, len(span.path) - start)) for start in starts]


def _neighbours(spans: list[Span], tile_cost: int) -> Iterator[list[Span]]:
    """Spans share a tile while the pairs that are computed only to be masked cost less than another tile."""
    last_group = np.full(max(int(span.path.max()) for span in spans) + 1, -1)
    group: list[Span] = []
    number = rows = keys = 0
    for span in spans:
        unseen = int(np.count_nonzero(last_group[span.path] != number))
        merged = (rows + span.new) * (keys + unseen)
        separate = rows * keys + span.new * len(span.path) + tile_cost
        if group and (rows + span.new > _MASKED_ROWS or merged > separate):
            yield group
            group, number, rows, keys, unseen = [], number + 1, 0, 0, len(span.path)
        group.append(span)
        last_group[span.path] = number
        rows, keys = rows + span.new, keys + unseen
    yield group


def _blocks(spans: list[Span], window: int | None, dtype: torch.dtype, device: torch.device) -> list[Block]:
    path, start = spans[0].path, spans[0].start
    if spans[0].new > _MASKED_ROWS:
        own = Block(_slots(path[start:], device), is_causal=True)
        return [Block(_slots(path[:start], device)), own] if start else [own]

    # Every row sees the keys at these positions.
    low = max(0, max(len(span.path) for span in spans) - window) if window else 0
    high = min(min(span.start, common_length(span.path, path)) for span in spans)
    if high - low < _UNMASKED_KEYS:
        return [_masked(spans, window, range(0), dtype, device)]
    return [Block(_slots(path[low:high], device)), _masked(spans, window, range(low, high), dtype, device)]


def _masked(spans: list[Span], window: int | None, left_out: range, dtype: torch.dtype, device: torch.device) -> Block:
    """The block of all that the rows see, but for the keys at the positions that are left out."""

    def key_positions(span: Span) -> Indices:
        first = max(0, span.start - window + 1) if window else 0
        return np.concatenate([np.arange(first, left_out.start), np.arange(max(first, left_out.stop), len(span.path))])

    positions = [key_positions(span) for span in spans]
    seen = np.concatenate([span.path[own] for span, own in zip(spans, positions, strict=True)])
    slots, columns = np.unique(seen, return_inverse=True)
    masked = np.ones((sum(span.new for span in spans), len(slots)), dtype=np.bool_)
    row = taken = 0
    for span, own in zip(spans, positions, strict=True):
        distances = np.arange(span.start, len(span.path))[:, None] - own
        is_hidden = (distances < 0) | (distances >= window) if window else distances < 0
        masked[row : row + span.new, columns[taken : taken + len(own)]] = is_hidden
        row, taken = row + span.new, taken + len(own)
    return Block(_slots(slots, device), additive_mask(torch.from_numpy(masked).to(device), dtype))


def _slots(slots: Indices, device: torch.device) -> Tensor | slice:
    """A slice if they are consecutive, since that copies no keys."""
    if (np.diff(slots) == 1).all():
        return slice(int(slots[0]), int(slots[-1]) + 1)
    return torch.from_numpy(slots).to(device)
