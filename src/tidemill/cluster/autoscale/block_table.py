"""The state of each block, from what its provider and its nodes report. No I/O and no clock of its own.

A block is running once one of its nodes serves, whatever the provider says, and it drains as a whole. It has ended only
when the provider says so or has forgotten it. Until then it counts towards `max_blocks`, and cancelling it is retried.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count

from tidemill.cluster.provider import JobStatus
from tidemill.cluster.strategy import ACTIVE, ENDED, Block, BlockState, Strategy, failed_rounds

SHUTDOWN_GRACE_S = 10.0
"""The time after a drain's deadline for the runners to stop and the node to exit."""
_ENDED_BLOCKS_KEPT = 20
# Rounds of failures that end a run. If no block has ever served, the cause is most likely in the config.
_ROUNDS_AT_FIRST, _ROUNDS_LATER = 3, 8


@dataclass(eq=False)
class BlockRecord:
    name: str
    submitted_at: float
    nodes: set[str] = field(default_factory=set)
    """The ids of the nodes that have joined and not yet left."""
    job: str | None = None
    """The provider's id, once it has given one."""
    provider_reason: str = ""
    started_at: float | None = None
    has_served: bool = False
    queued_s: float = 0.0
    """The block's age when the provider last reported it as pending."""
    running_tasks: int = 0
    idle_since: float | None = None
    drain_deadline: float | None = None
    """Set once the block starts to drain, for whatever reason. Infinite if the drain has no deadline."""
    drain_reason: str = ""
    has_failed: bool = False
    has_ended: bool = False

    def drain(self, deadline: float, reason: str) -> None:
        """The first reason and the earliest deadline are kept."""
        self.drain_reason = self.drain_reason or reason
        self.drain_deadline = deadline if self.drain_deadline is None else min(deadline, self.drain_deadline)

    def is_overdue(self, now: float) -> bool:
        return self.drain_deadline is not None and now >= self.drain_deadline + SHUTDOWN_GRACE_S

    def set_load(self, running_tasks: int, now: float) -> None:
        self.running_tasks = running_tasks
        if running_tasks or not self.has_served:
            self.idle_since = None
        elif self.idle_since is None:
            self.idle_since = now


class BlockTable:
    def __init__(self, strategy: Strategy, *, drain_s: float, start_timeout_s: float) -> None:
        self._strategy = strategy
        self._drain_s = drain_s
        self._start_timeout_s = start_timeout_s
        self._numbers = count(1)
        self._any_has_served = self._last_failure_is_conclusive = False
        self.blocks: dict[str, BlockRecord] = {}
        self.outage: str | None = None
        """The error message, for as long as the provider doesn't answer."""
        self.last_failure: BlockRecord | None = None

    @property
    def jobs(self) -> list[str]:
        """The ids of the jobs that may still exist."""
        return [block.job for block in self.blocks.values() if block.job is not None and not block.has_ended]

    @property
    def keeps_failing(self) -> bool:
        """Whether so many jobs have failed in a row that the user must be told."""
        return failed_rounds(self._strategy) >= (_ROUNDS_LATER if self._any_has_served else _ROUNDS_AT_FIRST)

    @property
    def must_give_up(self) -> bool:
        """Whether jobs keep failing, and no block is left to wait for."""
        return self.keeps_failing and self._last_failure_is_conclusive and not self.has_running

    @property
    def has_running(self) -> bool:
        return any(self.state(block) == BlockState.RUNNING for block in self.blocks.values())

    def state(self, block: BlockRecord) -> BlockState:
        if block.has_ended:
            orderly = BlockState.COMPLETED if block.has_served else BlockState.CANCELLED
            return BlockState.FAILED if block.has_failed else orderly
        if block.drain_deadline is not None:
            return BlockState.DRAINING
        if block.has_served:
            return BlockState.RUNNING
        return BlockState.PENDING if self.outage is None else BlockState.UNKNOWN

    def reason(self, block: BlockRecord) -> str:
        """Why the block is pending, is draining or has ended."""
        if block.drain_reason or block.has_served:
            return block.drain_reason
        return self.outage or ("starting" if block.started_at is not None else block.provider_reason)

    def waits_s(self) -> list[float]:
        """How long each active block was queued, or infinity if it doesn't serve yet."""
        active = [block for block in self.blocks.values() if self.state(block) in ACTIVE]
        return [block.queued_s if block.has_served else math.inf for block in active]

    def plan(self, outstanding: int, now: float, longest_task_s: float = 0) -> int:
        """Drain the surplus blocks, with time for their tasks to finish. Returns how many blocks to submit."""
        blocks = [
            Block(block.name, self.state(block), block.submitted_at, block.running_tasks, block.idle_since)
            for block in self.blocks.values()
        ]
        decision = self._strategy.decide(outstanding, blocks, now)
        for name in decision.remove:
            block = self.blocks[name]
            block.drain(now + max(self._drain_s, longest_task_s if block.running_tasks else 0), "no longer needed")
        for name in [name for name, block in self.blocks.items() if block.has_ended][:-_ENDED_BLOCKS_KEPT]:
            del self.blocks[name]
        return decision.add if self.outage is None else 0

    def jobs_to_cancel(self, now: float) -> list[str]:
        return [
            block.job
            for block in self.blocks.values()
            if block.job is not None and block.drain_deadline is not None and not block.has_ended
            if not block.nodes or block.is_overdue(now)
        ]

    def add(self, now: float) -> BlockRecord:
        """Call this before submitting the job, since its nodes may connect before its id is known."""
        block = BlockRecord(f"block-{next(self._numbers)}", now)
        self.blocks[block.name] = block
        return block

    def submission_refused(self, block: BlockRecord, error: str, now: float) -> None:
        self.fail(block, now, error)
        block.has_ended = True

    def submission_unanswered(self, block: BlockRecord, error: str) -> None:
        """Forget the block. If its job was created all the same, its nodes are rejected when they connect."""
        self.outage, block.drain_deadline, block.has_ended = error, -math.inf, True
        del self.blocks[block.name]

    def update(self, statuses: Mapping[str, JobStatus], now: float) -> None:
        """Apply the provider's answer about all of `jobs`."""
        self.outage = None
        for block in self.blocks.values():
            if block.job is None or block.has_ended:
                continue
            status = statuses.get(block.job, JobStatus(BlockState.FAILED, "the provider has forgotten it"))
            block.provider_reason = status.reason
            if status.state in ENDED:
                self.fail(block, now, status.reason or f"it has ended as {status.state}")
                block.drain_deadline, block.has_ended = -math.inf, True
            elif status.state == BlockState.PENDING:
                block.started_at, block.queued_s = None, now - block.submitted_at
            elif status.state == BlockState.RUNNING and not block.has_served:
                block.started_at = now if block.started_at is None else block.started_at
                if now - block.started_at >= self._start_timeout_s:
                    self.fail(block, now, f"it has run for {self._start_timeout_s:g} s, and none of its nodes serves")

    def node_serving(self, block: BlockRecord) -> None:
        block.has_served = self._any_has_served = True

    def node_draining(self, block: BlockRecord, deadline: float, now: float) -> None:
        """A block that drains before it has served, as with too short a wall time, counts as failed."""
        if not block.has_served:
            self.fail(block, now, "it was drained before it served")
        block.drain(deadline, "a node of it was drained")

    def node_left(self, block: BlockRecord, node: str, now: float) -> None:
        block.nodes.discard(node)
        self.fail(block, now, "a node of it was lost")

    def fail(self, block: BlockRecord, now: float, reason: str) -> None:
        """Mark the block as failed and drain its remaining nodes, unless it is draining already."""
        if block.drain_deadline is None:
            block.drain(now + self._drain_s, reason)
            block.has_failed, self.last_failure = True, block
            # A refusal may only mean that our other jobs, queued or draining, fill the cluster's limit for each user.
            self._last_failure_is_conclusive = not block.has_served and (block.job is not None or not self.jobs)
