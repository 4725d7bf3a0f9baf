"""Which row continues which, for layers that carry a state from token to token.

The rows of a packed batch are a tree of prefixes. A *segment* is a run of rows with no branch inside it. It starts from
the state that its parent segment ends with, or else from a stored one. So a state exists only where a segment ends.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from tidemill.model.attention.spans import Span

NONE = -1
ZERO_STATE = 0
"""The stored state that a sequence starts from. Nothing writes to it."""

Plan = TypeVar("Plan")


class Segment(NamedTuple):
    start: int
    length: int
    parent: int
    """An earlier segment, or `NONE`."""
    source: int
    """The stored state that it starts from, if it has no parent."""
    target: int
    """Where its last state is stored, or `NONE`."""
    fork: int
    """Its number among the segments that have children, or `NONE`."""


class Segments:
    """The rows of `spans`, in that order.

    `sources` has the stored state that each span starts from, or `NONE` for one that continues a row of this batch.
    `targets` says, by slot, where to store the state after that slot's row. One that is also a source must be that of
    the same span alone.
    """

    def __init__(
        self,
        spans: Sequence[Span],
        device: torch.device,
        sources: Sequence[int] | None = None,
        targets: Mapping[int, int] | None = None,
    ) -> None:
        self.device, self._plans = device, dict[Any, Any]()
        if sources is None:
            sources = [NONE if span.start else ZERO_STATE for span in spans]
        self.all = _cut([each for each in zip(spans, sources, strict=True) if each[0].new], targets or {})
        self.rows = sum(span.new for span in spans)
        self.forks = sum(segment.fork != NONE for segment in self.all)

    def plan(self, make: Callable[..., Plan], *options: Any) -> Plan:
        """`make(self, *options)`, which is worked out once for all the layers."""
        if (make, options) not in self._plans:
            self._plans[make, options] = make(self, *options)
        return self._plans[make, options]

    def tensor(self, indexes: Any) -> Tensor:
        return torch.from_numpy(np.asarray(indexes, dtype=np.int64)).to(self.device)

    @cached_property
    def table(self) -> Tensor:
        """[segments, the fields of a `Segment`]"""
        return self.tensor(self.all)

    @cached_property
    def targets(self) -> Tensor:
        """Of the segments that have one."""
        return self.tensor([segment.target for segment in self.all if segment.target != NONE])


@dataclass(frozen=True)
class Steps:
    """A decode batch: each row is a segment of its own, from one stored state to another. It needs no host work."""

    sources: Tensor
    targets: Tensor
    forks = 0

    @property
    def rows(self) -> int:
        return len(self.sources)

    @cached_property
    def table(self) -> Tensor:
        rows = torch.arange(self.rows, device=self.sources.device)
        none = torch.full_like(rows, NONE)
        return torch.stack([rows, torch.ones_like(rows), none, self.sources, self.targets, none], dim=1)


StateStore = Callable[[tuple[int, ...]], Tensor]
"""Called by each convolution and recurrence in turn with its state's shape. Returns the stored ones, in float32."""


class Recurrence(NamedTuple):
    """What one forward pass's recurrent layers work from. With no store, every sequence starts in the batch."""

    layout: Segments | Steps
    store: StateStore | None = None
    uses_kernel: bool = False
    """Whether they go through our CPU kernels, which store states in a shape of their own."""


def _cut(spans: list[tuple[Span, int]], targets: Mapping[int, int]) -> list[Segment]:
    slots = np.concatenate([span.path[span.start :] for span, _ in spans])
    continued = {int(span.path[span.start - 1]) for span, source in spans if source == NONE}
    last_rows = np.flatnonzero(np.isin(slots, [*continued, *targets])).tolist()
    found: list[Segment] = []
    forks: dict[int, int] = {}  # the segment that ends with each slot that is continued
    row = 0
    for span, source in spans:
        parent = forks[int(span.path[span.start - 1])] if source == NONE else NONE
        inner = last_rows[bisect_left(last_rows, row) : bisect_left(last_rows, row + span.new - 1)]
        for start, end in pairwise([row, *(each + 1 for each in inner), row + span.new]):
            slot = int(slots[end - 1])
            is_fork = slot in continued or end < row + span.new
            fork = len(forks) if is_fork else NONE
            found.append(Segment(start, end - start, parent, source, targets.get(slot, NONE), fork))
            parent, source = len(found) - 1, NONE
            if is_fork:
                forks[slot] = parent
        row += span.new
    return found
