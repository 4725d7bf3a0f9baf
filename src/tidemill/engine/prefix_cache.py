"""Which cache slot holds which prefix. No tensors.

Slots form a prefix tree with one token to a node. A slot's reference count is the number of paths through it. One with
no references stays cached until it is evicted, least recently used first, which is always a leaf. A slot can also be
allocated before its token is known, and is outside the tree until it is inserted or freed.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tidemill.model.attention.spans import Indices

_ROOT = -1


class PrefixCache:
    def __init__(self, capacity: int, on_evict: Callable[[int], None] = lambda _: None) -> None:
        self.capacity, self._on_evict = capacity, on_evict
        self._slots: dict[tuple[int, int], int] = {}  # by parent slot and token
        self._edges: list[tuple[int, int]] = []  # the parent and token of every slot used so far
        self._ref_counts: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._free: list[int] = []

    @property
    def available(self) -> int:
        """How many slots `extend` and `allocate` can give out, counting those that they would evict."""
        return self.capacity - len(self._edges) + len(self._evictable) + len(self._free)

    def look_up(self, path: Indices, tokens: Sequence[int]) -> list[int]:
        """The slots that continue `path`, which covers the start of `tokens`, to their longest cached prefix."""
        return self._cached(path, (tokens[position] for position in range(len(path), len(tokens))))

    def needed(self, path: Indices, tokens: Sequence[int]) -> int:
        """How many of the available slots `extend` would take."""
        return len(tokens) - sum(self._ref_counts[slot] > 0 for slot in self._cached(path, tokens))

    def take(self, path: Indices, found: list[int]) -> Indices:
        """Continue `path` with the first or all of the slots from `look_up`, and reference them."""
        for slot in found:
            self._reference(slot)
        return np.append(path, found) if found else path

    def extend(self, path: Indices, tokens: Sequence[int]) -> Indices:
        """Continue a path with a slot for each of `tokens`. The caller computes what they hold."""
        path, new = self.take(path, found := self._cached(path, tokens)), tokens[len(found) :]
        return self.insert(path, new, self.allocate(len(new))) if new else path

    def allocate(self, count: int) -> list[int]:
        return [self._allocate_one() for _ in range(count)]

    def insert(self, path: Indices, tokens: Sequence[int], allocated: Sequence[int]) -> Indices:
        """Continue `path` with `tokens`, each in its allocated slot. That is freed if the tree has the prefix."""
        added = []
        slot = int(path[-1]) if len(path) else _ROOT
        for token, own in zip(tokens, allocated, strict=True):
            edge = (slot, token)
            if (slot := self._slots.setdefault(edge, own)) == own:
                self._edges[own] = edge
            else:
                self.free(own)
            self._reference(slot)
            added.append(slot)
        return np.append(path, added)

    def free(self, slot: int) -> None:
        self._free.append(slot)

    def release(self, path: Indices) -> None:
        # From the leaf up, so that a child is always evicted before its parent.
        for slot in path[::-1].tolist():
            self._ref_counts[slot] -= 1
            if not self._ref_counts[slot]:
                self._evictable[slot] = None

    def _cached(self, path: Indices, following: Iterable[int]) -> list[int]:
        found = []
        slot = int(path[-1]) if len(path) else _ROOT
        for token in following:
            if (slot := self._slots.get((slot, token), _ROOT)) == _ROOT:
                break
            found.append(slot)
        return found

    def _reference(self, slot: int) -> None:
        self._ref_counts[slot] += 1
        self._evictable.pop(slot, None)

    def _allocate_one(self) -> int:
        if self._free:
            return self._free.pop()
        if len(self._edges) < self.capacity:
            self._edges.append((_ROOT, _ROOT))
            self._ref_counts.append(0)
            return len(self._edges) - 1
        slot, _ = self._evictable.popitem(last=False)
        del self._slots[self._edges[slot]]
        self._on_evict(slot)
        return slot
