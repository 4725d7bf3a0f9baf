"""What is known of each block, from its provider and from its nodes, and what follows. No I/O and no clock of its own.

A block runs once one of its nodes serves, whatever the provider says, and it leaves as a whole. It has ended only when
the provider says so or has forgotten it: until then it takes up room, and is cancelled again and again.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count

from tidemill.cluster.provider import JobStatus
from tidemill.cluster.strategy import ENDED, HELD, Block, BlockState, Strategy, failed_rounds

# After a drain's deadline, for the runners to be stopped and the node to go.
LEAVING_S = 10.0
_ENDED_KEPT = 20
# Rounds of failures that end a run. Where no block has ever served, the cause is most likely in the config.
_ROUNDS_AT_FIRST, _ROUNDS_LATER = 3, 8


@dataclass(eq=False)
class Entry:
    name: str
    submitted_at: float
    job: str | None = None
    """The provider's id, once it has given one."""
    said: JobStatus = field(default_factory=lambda: JobStatus(BlockState.PENDING))
    started_at: float | None = None
    nodes: set[str] = field(default_factory=set)
    """Those that have joined and not yet gone."""
    has_served: bool = False
    queued_s: float = 0.0
    """Its age when the provider last said that it waits."""
    running_tasks: int = 0
    idle_since: float | None = None
    leave_by: float | None = None
    """Set once it leaves, for whatever reason. Infinite for a drain with no deadline."""
    why: str = ""
    has_failed: bool = False
    has_ended: bool = False


class BlockTable:
    def __init__(self, strategy: Strategy, *, drain_s: float, start_timeout_s: float) -> None:
        self._strategy = strategy
        self._drain_s = drain_s
        self._start_timeout_s = start_timeout_s
        self._numbers = count(1)
        self._has_been_served = self._last_hope_has_failed = False
        self.entries: dict[str, Entry] = {}
        self.silence: str | None = None
        """Why the provider doesn't answer, while it doesn't."""
        self.last_failure: Entry | None = None

    @property
    def jobs(self) -> list[str]:
        """The ids of those that may still exist."""
        return [entry.job for entry in self.entries.values() if entry.job is not None and not entry.has_ended]

    @property
    def is_hopeless(self) -> bool:
        """So many jobs have failed in a row that the user must hear of it."""
        return failed_rounds(self._strategy) >= (_ROUNDS_LATER if self._has_been_served else _ROUNDS_AT_FIRST)

    @property
    def is_stranded(self) -> bool:
        """It is hopeless, and no block is left to wait for."""
        return self.is_hopeless and self._last_hope_has_failed and not self.has_running

    @property
    def has_running(self) -> bool:
        return any(self.state(entry) == BlockState.RUNNING for entry in self.entries.values())

    def state(self, entry: Entry) -> BlockState:
        if entry.has_ended:
            orderly = BlockState.COMPLETED if entry.has_served else BlockState.CANCELLED
            return BlockState.FAILED if entry.has_failed else orderly
        if entry.leave_by is not None:
            return BlockState.DRAINING
        if entry.has_served:
            return BlockState.RUNNING
        return BlockState.PENDING if self.silence is None else BlockState.UNKNOWN

    def reason(self, entry: Entry) -> str:
        """Why it waits, leaves or has ended."""
        if entry.why or entry.has_served:
            return entry.why
        return self.silence or ("starting" if entry.started_at is not None else entry.said.reason)

    def waits_s(self) -> list[float]:
        """How long each block that is held was queued: infinity for one that is yet to serve."""
        held = [entry for entry in self.entries.values() if self.state(entry) in HELD]
        return [entry.queued_s if entry.has_served else math.inf for entry in held]

    def plan(self, outstanding: int, now: float, longest_task_s: float = 0) -> int:
        """Tell the surplus to leave, once its tasks have had their time. Returns how many blocks to submit."""
        blocks = [
            Block(entry.name, self.state(entry), entry.submitted_at, entry.running_tasks, entry.idle_since)
            for entry in self.entries.values()
        ]
        decision = self._strategy.decide(outstanding, blocks, now)
        for name in decision.remove:
            entry = self.entries[name]
            self.leave(
                entry, now + max(self._drain_s, longest_task_s if entry.running_tasks else 0), "no longer needed"
            )
        for name in [name for name, entry in self.entries.items() if entry.has_ended][:-_ENDED_KEPT]:
            del self.entries[name]
        return decision.add if self.silence is None else 0

    def to_cancel(self, now: float) -> list[str]:
        return [
            entry.job
            for entry in self.entries.values()
            if entry.job is not None and entry.leave_by is not None and not entry.has_ended
            if not entry.nodes or now >= entry.leave_by + LEAVING_S
        ]

    def open(self, now: float) -> Entry:
        """Before the job is submitted, since its nodes may come sooner than its id."""
        entry = Entry(f"block-{next(self._numbers)}", now)
        self.entries[entry.name] = entry
        return entry

    def refused(self, entry: Entry, error: str, now: float) -> None:
        self.fail(entry, now, error)
        entry.has_ended = True

    def unanswered(self, entry: Entry, error: str) -> None:
        """Its submission got no answer. If the job exists all the same, its nodes will be turned away."""
        self.silence, entry.leave_by, entry.has_ended = error, -math.inf, True
        del self.entries[entry.name]

    def heard(self, statuses: Mapping[str, JobStatus], now: float) -> None:
        """The provider's answer about all of `jobs`."""
        self.silence = None
        for entry in self.entries.values():
            if entry.job is None or entry.has_ended:
                continue
            entry.said = said = statuses.get(entry.job, JobStatus(BlockState.FAILED, "the provider has forgotten it"))
            if said.state in ENDED:
                self.fail(entry, now, said.reason or f"it has ended as {said.state}")
                entry.leave_by, entry.has_ended = -math.inf, True
            elif said.state == BlockState.PENDING:
                entry.started_at, entry.queued_s = None, now - entry.submitted_at
            elif said.state == BlockState.RUNNING and not entry.has_served:
                entry.started_at = now if entry.started_at is None else entry.started_at
                if now - entry.started_at >= self._start_timeout_s:
                    self.fail(entry, now, f"it has run for {self._start_timeout_s:g} s, and none of its nodes serves")

    def serves(self, entry: Entry) -> None:
        entry.has_served = self._has_been_served = True

    def note_load(self, entry: Entry, running_tasks: int, now: float) -> None:
        entry.running_tasks = running_tasks
        if running_tasks or not entry.has_served:
            entry.idle_since = None
        elif entry.idle_since is None:
            entry.idle_since = now

    def node_drains(self, entry: Entry, by: float, now: float) -> None:
        """By its own will or another's. A block that only ever drains, as with too short a wall time, is a failure."""
        if not entry.has_served:
            self.fail(entry, now, "it was drained before it served")
        self.leave(entry, by, "a node of it was drained")

    def node_left(self, entry: Entry, node: str, now: float) -> None:
        entry.nodes.discard(node)
        self.fail(entry, now, "a node of it was lost")

    def fail(self, entry: Entry, now: float, why: str) -> None:
        """Unless it is leaving anyway. Any nodes that it still has get the time of a drain."""
        if entry.leave_by is None:
            self.leave(entry, now + self._drain_s, why)
            entry.has_failed, self.last_failure = True, entry
            # A refusal may only mean that our other jobs, queued or draining, fill a site's limit for each user.
            self._last_hope_has_failed = not entry.has_served and (entry.job is not None or not self.jobs)

    def leave(self, entry: Entry, by: float, why: str) -> None:
        entry.why = entry.why or why
        entry.leave_by = by if entry.leave_by is None else min(by, entry.leave_by)
