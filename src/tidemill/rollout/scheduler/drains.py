"""Watching for draining nodes on behalf of runners that have no lease, which Ray may have placed anywhere."""

import asyncio
import contextlib
from collections.abc import Iterator

from tidemill.cluster.autoscale.lease import DRAIN_POLL_S, DrainNotice
from tidemill.cluster.state import seconds_to_drain
from tidemill.rollout.scheduler.runner_handle import RunnerHandle


class DrainWatcher:
    def __init__(self) -> None:
        self._nodes: dict[DrainNotice, str] = {}
        self._has_nodes = asyncio.Event()

    @contextlib.contextmanager
    def notice_for(self, handle: RunnerHandle) -> Iterator[DrainNotice]:
        """Yields a notice that is given if the runner's node drains. The driver's own node is not watched."""
        notice = DrainNotice()
        if handle.is_remote:
            self._nodes[notice] = handle.location["node"]
            self._has_nodes.set()
        try:
            yield notice
        finally:
            self._nodes.pop(notice, None)

    async def watch(self) -> None:
        self._has_nodes = asyncio.Event()  # a scheduler may be started again, on another event loop
        while True:
            if not self._nodes:
                self._has_nodes.clear()
                await self._has_nodes.wait()
            draining = await asyncio.to_thread(seconds_to_drain)
            for notice, node in self._nodes.items():
                if node in draining:
                    notice.give(draining[node])
            await asyncio.sleep(DRAIN_POLL_S)
