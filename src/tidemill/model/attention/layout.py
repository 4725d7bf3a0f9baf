"""Which token attends to which, when many sequences share one flat, unpadded batch.

Every distinct prefix has one *slot*, which holds the key and value of its last token. A sequence is a *path* of
slots, so sequences that start alike share the start of their paths. The batch has one row for each slot that is
yet to be computed. In the trainer a slot is simply that row; in the engine it is a place in the cache.

A `Layout` cuts the rows into *tiles*, which attend to just the slots that they can see. The host works those out, and
their shapes differ from pass to pass. A `PathTable` has one row for each path, and a fixed shape that needs no work on
the host, but each row reads the keys of a shared prefix for itself.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch

from tidemill.model.attention.spans import Indices, Span
from tidemill.model.attention.tiling import Tile, additive_mask, dense_tiles, varlen_tiles


class Layout:
    """The rows of `spans`, in that order. Built once for a forward pass and used by every layer."""

    def __init__(self, spans: Sequence[Span], device: torch.device, uses_kernel: bool = False) -> None:
        self.spans, self._device, self.uses_kernel = spans, device, uses_kernel
        self._row_ranges: dict[int, torch.Tensor] = {}
        self._longest = max(len(span.path) for span in spans)
        self._tiles: dict[tuple[int | None, torch.dtype], list[Tile]] = {}
        self.positions = self._joined([np.arange(span.start, len(span.path)) for span in spans])
        self.row_slots = self._joined([span.path[span.start :] for span in spans])

    def tiles(self, window: int | None, dtype: torch.dtype) -> list[Tile]:
        """For a kernel that takes a mask, in layers that look back at most `window` tokens."""
        window = window if window and window < self._longest else None
        if (window, dtype) not in self._tiles:
            self._tiles[window, dtype] = dense_tiles(self.spans, window, dtype, self._device)
        return self._tiles[window, dtype]

    @cached_property
    def varlen_tiles(self) -> list[Tile]:
        """For a variable-length kernel, which applies a window itself."""
        return varlen_tiles(self.spans, self._device)

    @cached_property
    def paths(self) -> torch.Tensor:
        """The spans' paths, end to end."""
        return self._joined([span.path for span in self.spans])

    @cached_property
    def last_slot(self) -> int:
        return max(int(span.path.max()) for span in self.spans)

    def row_ranges(self, size: int) -> torch.Tensor:
        """For a kernel that follows the paths itself: each span's rows, at most `size` at a time.

        Each range is its first row, its number of rows, the first one's position, and where its path starts in `paths`.
        """
        if size not in self._row_ranges:
            ranges, row, path = [], 0, 0
            for span in self.spans:
                ranges += [(row + i, min(size, span.new - i), span.start + i, path) for i in range(0, span.new, size)]
                row, path = row + span.new, path + len(span.path)
            self._row_ranges[size] = torch.tensor(ranges).view(-1, 4)
        return self._row_ranges[size]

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
        self._masks: dict[tuple[int | None, torch.dtype], torch.Tensor] = {}

    def mask(self, window: int | None, dtype: torch.dtype) -> torch.Tensor:
        """The additive mask, [rows, width]."""
        if (window, dtype) not in self._masks:
            distances = self.columns - torch.arange(self.table.shape[1], device=self.table.device)
            masked = (distances < 0) | (distances >= (window or self.table.shape[1]))
            self._masks[window, dtype] = additive_mask(masked, dtype)
        return self._masks[window, dtype]


def padded_paths(paths: Sequence[Indices], width: int) -> torch.Tensor:
    """The paths as a [paths, width] tensor on the CPU. Each is padded with its first slot, which is always filled."""
    table = np.empty((len(paths), width), dtype=np.int64)
    for row, path in zip(table, paths, strict=True):
        row[: len(path)], row[len(path) :] = path, path[0]
    return torch.from_numpy(table)
