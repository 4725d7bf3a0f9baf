"""Which cache slot holds which prefix. No tensors.

Slots form a tree with one token to a node. A slot is held by every path through it. One that nobody holds stays
until its room is needed, and the least recently used goes first, which is always a leaf.
"""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from tidemill.model.layout import Indices

_ROOT = -1


class PrefixCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._slots: dict[tuple[int, int], int] = {}  # by parent and token
        self._edges: list[tuple[int, int]] = []  # the reverse, for every slot used so far
        self._holders: list[int] = []
        self._unheld: OrderedDict[int, None] = OrderedDict()

    @property
    def room(self) -> int:
        """How many slots `grow` can give out."""
        return self.capacity - len(self._edges) + len(self._unheld)

    def follow(self, path: Indices, tokens: Sequence[int]) -> Indices:
        """`path`, which covers the start of `tokens`, continued and held for as far as the cache has them."""
        found = []
        slot = int(path[-1]) if len(path) else _ROOT
        for position in range(len(path), len(tokens)):
            if (slot := self._slots.get((slot, tokens[position]), _ROOT)) == _ROOT:
                break
            self._holders[slot] += 1
            self._unheld.pop(slot, None)
            found.append(slot)
        return np.append(path, found) if found else path

    def grow(self, path: Indices, tokens: Sequence[int]) -> Indices:
        """`path`, as `follow` left it, with a new slot for each of `tokens`. The caller computes what they hold."""
        added = []
        parent = int(path[-1]) if len(path) else _ROOT
        for token in tokens:
            edge = (parent, token)
            if len(self._edges) < self.capacity:
                slot = len(self._edges)
                self._edges.append(edge)
                self._holders.append(1)
            else:
                slot, _ = self._unheld.popitem(last=False)
                del self._slots[self._edges[slot]]
                self._edges[slot], self._holders[slot] = edge, 1
            self._slots[edge] = parent = slot
            added.append(slot)
        return np.append(path, added)

    def release(self, path: Indices) -> None:
        # From the leaf up, so that a child is always evicted before its parent.
        for slot in path[::-1].tolist():
            self._holders[slot] -= 1
            if not self._holders[slot]:
                self._unheld[slot] = None
