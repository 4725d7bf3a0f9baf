"""A node lease, by which the fleet lends a node to a run, and the interface of the workload that uses it."""

import asyncio
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

DRAIN_POLL_S = 1.0
"""The interval at which to poll for draining nodes, since Ray has no event for a drain."""


class DrainNotice:
    """Notice to leave a node. Once it is `given`, no new work starts. Once it is `due`, running work is stopped."""

    def __init__(self) -> None:
        self.given, self.due = asyncio.Event(), asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    def give(self, within_s: float) -> None:
        """A later call may bring the deadline forward, but not put it back."""
        self.given.set()
        loop = asyncio.get_running_loop()
        if loop.time() + within_s < (self._timer.when() if self._timer else math.inf):
            if self._timer:
                self._timer.cancel()
            self._timer = loop.call_later(max(0.0, within_s), self.due.set)


class NodeLease:
    def __init__(self, node_id: str, placement: Any = None, on_change: Callable[[], None] = lambda: None) -> None:
        self.node_id = node_id
        self.placement = placement or on_node(node_id)
        """The scheduling strategy that places an actor on the node."""
        self.notice = DrainNotice()
        self.is_ready = False
        self.fault: str | None = None
        self._on_change = on_change

    def report_ready(self) -> None:
        self.is_ready = True
        self._on_change()

    def report_fault(self, reason: str) -> None:
        self.fault = self.fault or reason
        self._on_change()


class Workload(Protocol):
    longest_task_s: float

    def outstanding(self, held_slots: int, waits_s: Sequence[float], now: float) -> int:
        """How many slots the work could use. The arguments are those of `Load.outstanding`."""

    def running_tasks(self, lease: NodeLease) -> int: ...

    async def run_on(self, lease: NodeLease) -> None:
        """Run work on the node until the lease's notice has drained it. If cancelled, stop the work at once."""


def on_node(node: str) -> Any:
    return NodeAffinitySchedulingStrategy(node, soft=False)


async def accepts_tasks(node: str) -> bool:
    """Probe the node with an empty task, since Ray takes about 15 s to list a killed node as dead."""
    try:
        await ray.remote(num_cpus=0, max_retries=0)(lambda: None).options(scheduling_strategy=on_node(node)).remote()
    except ray.exceptions.RayError:
        return False
    return True
