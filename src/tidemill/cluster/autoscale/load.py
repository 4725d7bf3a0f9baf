"""The load that the strategy is told of, for work that comes in batches. No I/O and no clock of its own.

A batch's backlog falls to nothing and comes back with the next. Told as it is, that would have the strategy give up
blocks, or places in a long queue, that it must ask for again a moment later.
"""

import math
import statistics
from collections.abc import Sequence


class Load:
    """It counts in slots. `own_slots` are those that the run has without any block.

    Blocks are kept through a batch's tail for `patience` times as long as they were queued. So queueing for them again
    adds at most about one part in `patience` to the batch's time.
    """

    def __init__(self, patience: float, own_slots: int = 0) -> None:
        self._patience = patience
        self._own_slots = own_slots
        self._last_batch: int | None = None
        self._unseen = 0
        self._ebbs_since: float | None = None

    def note_batch(self, slots: int) -> None:
        self._last_batch = self._unseen = slots
        self._ebbs_since = None

    def outstanding(self, slots: int, held_slots: int, waits_s: Sequence[float], now: float) -> int:
        """`slots` is the work in hand, and `held_slots` how much the present blocks would satisfy.

        `waits_s` has how long each of those blocks was queued: infinity for one that is yet to serve.
        """
        if self._last_batch is None:  # the model loads, and the first blocks are meant to be there for it
            return held_slots
        # A batch counts once at its full size, though some of it may be done by the time that it is asked after.
        slots, self._unseen = max(slots, self._unseen), 0
        needed = max(0, slots - self._own_slots)
        # What the next batch will need is reason to keep what we have, and none yet to grow.
        soon = min(self._last_batch - self._own_slots, held_slots)
        if needed >= soon:
            return needed
        self._ebbs_since = now if self._ebbs_since is None else self._ebbs_since
        patience_s = math.inf if math.inf in waits_s else self._patience * statistics.median(waits_s or [0])
        return needed if slots and now - self._ebbs_since >= patience_s else soon
