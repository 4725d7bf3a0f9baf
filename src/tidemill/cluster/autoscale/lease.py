"""A place that the fleet lends for a while, and what is asked of whoever uses it."""

import asyncio
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

LOOK_S = 1.0
"""Between two looks for draining nodes, for which Ray has no event."""


class DrainNotice:
    """To leave. Once it is `given`, nothing new starts. Once it is `due`, what still runs is stopped."""

    def __init__(self) -> None:
        self.given, self.due = asyncio.Event(), asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    def give(self, within_s: float) -> None:
        """A later call may shorten the time, but not lengthen it."""
        self.given.set()
        loop = asyncio.get_running_loop()
        if loop.time() + within_s < (self._timer.when() if self._timer else math.inf):
            if self._timer:
                self._timer.cancel()
            self._timer = loop.call_later(max(0.0, within_s), self.due.set)


class NodeLease:
    def __init__(self, node: str, placement: Any = None, on_news: Callable[[], None] = lambda: None) -> None:
        self.node = node
        self.placement = placement or on_node(node)
        """The scheduling strategy that puts an actor there."""
        self.notice = DrainNotice()
        self.serves = False
        self.fault: str | None = None
        self._on_news = on_news

    def report_ready(self) -> None:
        self.serves = True
        self._on_news()

    def report_fault(self, why: str) -> None:
        self.fault = self.fault or why
        self._on_news()


class Workload(Protocol):
    longest_task_s: float

    def outstanding(self, held_slots: int, waits_s: Sequence[float], now: float) -> int:
        """The slots that its work could use. The arguments are those of `Load.outstanding`."""

    def running_tasks(self, site: NodeLease) -> int: ...

    async def use(self, site: NodeLease) -> None:
        """Returns once it has left, after the site's notice. If it is cancelled, it leaves at once."""


def on_node(node: str) -> Any:
    return NodeAffinitySchedulingStrategy(node, soft=False)


async def takes_work(node: str) -> bool:
    """By trying, since Ray takes a quarter of a minute to list a killed node as dead."""
    try:
        await ray.remote(num_cpus=0, max_retries=0)(lambda: None).options(scheduling_strategy=on_node(node)).remote()
    except ray.exceptions.RayError:
        return False
    return True
