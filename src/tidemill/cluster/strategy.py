"""The scaling strategy: how many blocks to keep, and which to release. No I/O and no clock of its own.

Growth follows the load at once. Shrinking waits until the surplus has lasted, and nothing else ever removes a block:
so under a steady load a job keeps its place in the provider's queue, however long that is.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from fractions import Fraction

from tidemill.core.errors import InputError

MAX_BACKOFF_S = 300.0
# A block that has run for this long counts as healthy, even if it has had no task.
_HEALTHY_AFTER_S = 60.0


class BlockState(StrEnum):
    PENDING = "PENDING"
    RUNNING = "RUNNING"
    UNKNOWN = "UNKNOWN"
    """The provider doesn't answer. The block counts as active, or an outage would cause a flood of new jobs."""
    DRAINING = "DRAINING"
    COMPLETED = "COMPLETED"
    CANCELLED = "CANCELLED"
    FAILED = "FAILED"


ACTIVE = (BlockState.PENDING, BlockState.UNKNOWN, BlockState.RUNNING)
"""The states that count towards the wanted number of blocks, in the order in which blocks are released."""
ENDED = (BlockState.COMPLETED, BlockState.CANCELLED, BlockState.FAILED)


@dataclass(frozen=True)
class Block:
    """One provider job. Its times are on the clock of `decide`'s `now`."""

    id: str
    state: BlockState
    submitted_at: float
    running_tasks: int = 0
    idle_since: float | None = None


@dataclass(frozen=True)
class Decision:
    add: int
    remove: tuple[str, ...]
    """The ids of the blocks to release. Cancel a block that is still queued, and drain one that runs."""


class Strategy:
    """Wants `ceil(outstanding * parallelism / slots_per_block)` blocks, within the minimum and the maximum.

    It starts with at least `init_blocks`. A block is released once it has been surplus for `max_idle_s`.
    """

    def __init__(
        self,
        *,
        slots_per_block: int,
        max_blocks: int,
        init_blocks: int = 0,
        min_blocks: int = 0,
        parallelism: float = 1.0,
        max_idle_s: float = 120.0,
    ) -> None:
        if not (0 <= min_blocks <= max_blocks and 0 <= init_blocks <= max_blocks):
            raise InputError(f"min_blocks and init_blocks must be from 0 to max_blocks, which is {max_blocks}.")
        if not (slots_per_block > 0 and 0 <= parallelism < math.inf and max_idle_s >= 0):
            raise InputError("slots_per_block must be above 0, and parallelism and max_idle_s at least 0.")
        # In floating point, 30 tasks at a parallelism of 0.1 would need slightly more than 3 slots.
        self._blocks_per_task = Fraction(str(parallelism)) / Fraction(slots_per_block)
        self._init, self._min, self._max = init_blocks, min_blocks, max_blocks
        self._max_idle_s = max_idle_s
        self._surplus_since: list[float] | None = None  # item i: since when the surplus has been above i
        self._backoff = _Backoff()

    def decide(self, outstanding: int, blocks: Sequence[Block], now: float) -> Decision:
        """`outstanding` is the tasks that wait or run. `blocks` has every block that isn't known to have ended."""
        self._backoff.observe(blocks, now)
        active = [block for block in blocks if block.state in ACTIVE]
        wanted = min(max(math.ceil(Fraction(outstanding) * self._blocks_per_task), self._min), self._max)
        if self._surplus_since is None:
            wanted = wanted if blocks else max(wanted, self._init)
            idle = [block for block in active if not block.running_tasks]
            self._surplus_since = sorted(block.idle_since for block in idle if block.idle_since is not None)

        surplus = max(0, len(active) - wanted)
        self._surplus_since = (self._surplus_since + [now] * surplus)[:surplus]
        expired = sum(now - since >= self._max_idle_s for since in self._surplus_since)
        del self._surplus_since[:expired]
        remove = tuple(block.id for block in sorted(active, key=_release_order)[:expired]) if expired else ()
        self._backoff.release(remove)

        headroom = self._max - sum(block.state not in ENDED for block in blocks)
        return Decision(max(0, min(wanted - len(active), headroom)) if now >= self._backoff.until else 0, remove)


def failed_rounds(strategy: Strategy) -> int:
    """How many rounds of jobs have failed or vanished since a new block last worked."""
    return strategy._backoff.rounds


def _release_order(block: Block) -> tuple[float, ...]:
    """A sort key: the newest queued job comes first, then the longest idle block, and the busiest block last."""
    idle_since = math.inf if block.idle_since is None else block.idle_since
    return block.running_tasks, ACTIVE.index(block.state), idle_since, -block.submitted_at


class _Backoff:
    """Exponential backoff. Jobs that were in flight together fail as one round, and the first round has no delay."""

    def __init__(self) -> None:
        self.rounds = 0
        self.until = self._last_round = -math.inf
        self._known: dict[str, Block] = {}
        # The new blocks that are not yet known to be healthy, and when each started to run.
        self._unconfirmed: dict[str, float | None] = {}

    def observe(self, blocks: Sequence[Block], now: float) -> None:
        before, self._known = self._known, {block.id: block for block in blocks}
        failed = [block for name, block in before.items() if name not in self._known and block.state in ACTIVE]
        unconfirmed: dict[str, float | None] = {}
        for block in blocks:
            earlier = before.get(block.id)
            if block.state == BlockState.FAILED and not (earlier and earlier.state == BlockState.FAILED):
                failed.append(block)
            elif block.state in ACTIVE and (earlier is None or block.id in self._unconfirmed):
                since = self._unconfirmed.get(block.id)
                since = now if since is None and block.state == BlockState.RUNNING else since
                if block.running_tasks or (since is not None and now - since >= _HEALTHY_AFTER_S):
                    self.rounds, self.until = 0, -math.inf
                else:
                    unconfirmed[block.id] = since
        self._unconfirmed = unconfirmed
        if any(block.submitted_at >= self._last_round or not self.rounds for block in failed):
            self.until = now + (min(2.0 ** min(self.rounds, 30), MAX_BACKOFF_S) if self.rounds else 0)
            self.rounds, self._last_round = self.rounds + 1, now

    def release(self, ids: Sequence[str]) -> None:
        """Forget blocks that the strategy has released, so that their end doesn't count as a failure."""
        for name in ids:
            del self._known[name]
