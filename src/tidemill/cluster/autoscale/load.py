"""Smooths the load that the strategy sees, for work that comes in batches. No I/O and no clock of its own.

A batch's backlog falls to zero and returns with the next batch. Given the raw backlog, the strategy would release
blocks, or their places in a long queue, and ask for them again a moment later.
"""

import math
import statistics
from collections.abc import Sequence


class Load:
    """The load, in slots. `own_slots` are those that the run has without any block.

    Blocks are kept through a batch's tail for `patience` times as long as they were queued. So queueing for them again
    adds at most about `1 / patience` to the batch's time.
    """

    def __init__(self, patience: float, own_slots: int = 0) -> None:
        self._patience = patience
        self._own_slots = own_slots
        self._last_batch: int | None = None
        self._unreported_batch = 0
        self._tail_since: float | None = None

    def record_batch(self, slots: int) -> None:
        self._last_batch = self._unreported_batch = slots
        self._tail_since = None

    def outstanding(self, slots: int, held_slots: int, waits_s: Sequence[float], now: float) -> int:
        """`slots` is the work that waits or runs, and `held_slots` the load that the active blocks would satisfy.

        `waits_s` has how long each of those blocks was queued, or infinity if it doesn't serve yet.
        """
        if self._last_batch is None:  # the model is loading, and the initial blocks are kept for the first batch
            return held_slots
        # Each batch is reported once at its full size, even if part of it has finished before this call.
        slots, self._unreported_batch = max(slots, self._unreported_batch), 0
        needed = max(0, slots - self._own_slots)
        # The next batch's expected need keeps the active blocks, but adds none.
        expected = min(self._last_batch - self._own_slots, held_slots)
        if needed >= expected:
            return needed
        self._tail_since = now if self._tail_since is None else self._tail_since
        patience_s = math.inf if math.inf in waits_s else self._patience * statistics.median(waits_s or [0])
        return needed if slots and now - self._tail_since >= patience_s else expected
