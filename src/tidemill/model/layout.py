"""Which token attends to which, when many sequences share one flat, unpadded batch.

Every distinct prefix has one *slot*, which holds the key and value of its last token. A sequence is a *path* of
slots, so sequences that start alike share the start of their paths. The batch has one row for each slot that is
yet to be computed. In the trainer a slot is simply that row; in the engine it is a place in the cache.

A `Layout` cuts the rows into *tiles*, each a small masked attention over just the slots that its rows can see. The host
works those out, and their shapes differ from pass to pass. A `PathTable` has one row for each path, and a fixed
shape that needs no work on the host, but each row reads the keys of a shared prefix for itself.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

Indices = NDArray[np.int64]

# The most rows in a tile, and what starting another tile costs, in query-key pairs.
_CPU_TILING = (256, 16_384)
_ACCELERATOR_TILING = (2048, 4_194_304)


@dataclass(frozen=True, slots=True)
class Span:
    """A path whose last `new` slots are rows of this batch."""

    path: Indices
    new: int


@dataclass(frozen=True, slots=True)
class _Tile:
    slots: Indices  # [keys]
    row_positions: Indices  # [rows]
    key_positions: Indices  # [keys]
    visible: NDArray[np.bool_]  # [rows, keys]


class Layout:
    """The rows of `spans`, in that order. Built once for a forward pass and used by every layer."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        max_rows, overhead = _CPU_TILING if device.type == "cpu" else _ACCELERATOR_TILING
        self._device = device
        self._tiles = [_tile(group) for group in _groups(_split(spans, max_rows), max_rows, overhead)]
        self._masks: dict[tuple[int | None, torch.dtype], list[torch.Tensor]] = {}
        self.row_counts = [len(tile.row_positions) for tile in self._tiles]
        self.key_counts = [len(tile.slots) for tile in self._tiles]
        self.positions = self._joined([tile.row_positions for tile in self._tiles])
        self.row_slots = self._joined([span.path[len(span.path) - span.new :] for span in spans])
        self.key_slots = self._joined([tile.slots for tile in self._tiles])

    def masks(self, window: int | None, dtype: torch.dtype) -> list[torch.Tensor]:
        """Each tile's additive mask, [rows, keys], for layers that look back at most `window` tokens."""
        if (window, dtype) not in self._masks:
            self._masks[window, dtype] = [self._mask(tile, window, dtype) for tile in self._tiles]
        return self._masks[window, dtype]

    def _mask(self, tile: _Tile, window: int | None, dtype: torch.dtype) -> torch.Tensor:
        visible = tile.visible
        if window is not None:
            visible = visible & (tile.key_positions > tile.row_positions[:, None] - window)
        return _additive(torch.from_numpy(~visible).to(self._device), dtype)

    def _joined(self, parts: list[Indices]) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(parts)).to(self._device)


class PathTable:
    """A decode batch. Each row is the slot at `columns`, [rows, 1], of its path in `table`, [rows, width].

    Later columns are masked.
    """

    def __init__(self, table: torch.Tensor, columns: torch.Tensor, context_length: int, uses_kernel: bool) -> None:
        self.table, self.columns, self.uses_kernel = table, columns, uses_kernel
        self.row_slots = table.gather(1, columns)[:, 0]
        # A row may run past the context, where a learnt embedding has no position. No prompt reaches such a slot.
        self.positions = columns[:, 0].clamp(max=context_length - 1)
        self._distances = columns - torch.arange(table.shape[1], device=table.device)
        self._masks: dict[tuple[int | None, torch.dtype], torch.Tensor] = {}

    def mask(self, window: int | None, dtype: torch.dtype) -> torch.Tensor:
        """The additive mask, [rows, width]."""
        if (window, dtype) not in self._masks:
            masked = (self._distances < 0) | (self._distances >= (window or self.table.shape[1]))
            self._masks[window, dtype] = _additive(masked, dtype)
        return self._masks[window, dtype]


def padded_paths(paths: Sequence[Indices], width: int) -> torch.Tensor:
    """The paths as a [paths, width] tensor on the CPU. Each is padded with its first slot, which is always filled."""
    table = np.empty((len(paths), width), dtype=np.int64)
    for row, path in zip(table, paths, strict=True):
        row[: len(path)], row[len(path) :] = path, path[0]
    return torch.from_numpy(table)


def _additive(masked: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros_like(masked, dtype=dtype).masked_fill_(masked, -torch.inf)


def _split(spans: Sequence[Span], max_rows: int) -> list[Span]:
    return [
        Span(span.path[: start + max_rows], min(max_rows, len(span.path) - start))
        for span in spans
        for start in range(len(span.path) - span.new, len(span.path), max_rows)
    ]


def _groups(spans: list[Span], max_rows: int, overhead: int) -> Iterator[list[Span]]:
    """Neighbours share a tile while the pairs that are computed only to be masked cost less than another tile."""
    last_group = np.full(max(int(span.path.max()) for span in spans) + 1, -1)
    group: list[Span] = []
    number = rows = keys = 0
    for span in spans:
        unseen = int(np.count_nonzero(last_group[span.path] != number))
        merged = (rows + span.new) * (keys + unseen)
        separate = rows * keys + span.new * len(span.path) + overhead
        if group and (rows + span.new > max_rows or merged > separate):
            yield group
            group, number, rows, keys, unseen = [], number + 1, 0, 0, len(span.path)
        group.append(span)
        last_group[span.path] = number
        rows, keys = rows + span.new, keys + unseen
    yield group


def _tile(spans: list[Span]) -> _Tile:
    slots, columns = np.unique(np.concatenate([span.path for span in spans]), return_inverse=True)
    row_positions = np.empty(sum(span.new for span in spans), dtype=np.int64)
    key_positions = np.empty(len(slots), dtype=np.int64)
    visible = np.zeros((len(row_positions), len(slots)), dtype=np.bool_)
    row = taken = 0
    for span in spans:
        positions = np.arange(len(span.path))
        own_rows, own_columns = slice(row, row + span.new), columns[taken : taken + len(positions)]
        row_positions[own_rows] = positions[-span.new :]
        key_positions[own_columns] = positions
        visible[own_rows, own_columns] = positions <= row_positions[own_rows, None]
        row, taken = row + span.new, taken + len(positions)
    return _Tile(slots, row_positions, key_positions, visible)
