"""What follows when a runner can't reach the store. Either the store has broken, or that runner is cut off from it.

The driver tries the store itself to tell which. No attempt starts meanwhile, nor while a broken store is replaced.
"""

from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from typing import Any, NamedTuple

from tidemill.cluster.runtime import watchdog
from tidemill.core.process import clock
from tidemill.rollout.results import Outcome
from tidemill.rollout.scheduler.queue import Queue
from tidemill.rollout.scheduler.work import Attempt

StoreProbe = Callable[[str], Awaitable[bool]]
"""Whether the store at an address is sound. If it is not, another must be on its way."""


class _Report(NamedTuple):
    attempt: Attempt
    outcome: Outcome
    node: str


class StoreReach:
    def __init__(
        self, queue: Queue, spawn: Callable[[Coroutine[Any, Any, None]], object], dispatch: Callable[[], None]
    ) -> None:
        self._queue, self._spawn, self._dispatch = queue, spawn, dispatch
        self.probe: StoreProbe | None = None
        self._address: str | None = None
        self._reports: list[_Report] = []  # of the current store, and not yet found to be the runners' faults
        self._named_nodes: set[str] = set()

    @property
    def is_in_doubt(self) -> bool:
        return bool(self._reports)

    def use(self, address: str | None) -> None:
        if address != self._address:
            was_in_doubt, self._address, self._reports = self.is_in_doubt, address, []
            if was_in_doubt:
                self._dispatch()

    def report(self, attempt: Attempt, outcome: Outcome, node: str) -> None:
        """The queue has taken that outcome, and the attempt's subtask waits again."""
        if self.probe and self._address and outcome.lost_store == self._address:
            self._reports.append(_Report(attempt, outcome, node))
            if len(self._reports) == 1:
                self._spawn(self._judge(self.probe, self._address))

    async def _judge(self, probe: StoreProbe, address: str) -> None:
        """A probe says nothing about the reports that have come since it began."""
        while (count := len(self._reports)) and await probe(address) and address == self._address:
            judged, self._reports = self._reports[:count], self._reports[count:]
            for attempt, outcome, node in judged:
                error = (
                    f"Runner {attempt.runner}, on node {node[:8]}, can't reach the store, though the driver can. "
                    f"Check the network and any firewall between their nodes. The runner's error: {outcome.error}"
                )
                self._queue.cut_off(attempt, replace(outcome, error=error), clock.now())
                if node not in self._named_nodes:
                    self._named_nodes.add(node)
                    watchdog.report(error)
            self._dispatch()
