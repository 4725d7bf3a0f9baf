"""Tracks each node of a block from joining to leaving: leases it to the workload, and passes on drains.

A node's control connection shows at once that it has joined or gone. Ray has no event for a drain, so that is polled.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray

from tidemill.cluster.autoscale.block_table import BlockRecord, BlockTable
from tidemill.cluster.autoscale.lease import DRAIN_POLL_S, NodeLease, Workload
from tidemill.cluster.autoscale.node_launcher import ACCEPTED
from tidemill.cluster.runtime import ray_internals
from tidemill.cluster.state import seconds_to_drain
from tidemill.core.process import clock
from tidemill.core.process.waiting import cancel, until_set
from tidemill.core.user_code import describe


@dataclass(eq=False)
class _LeasedNode:
    block: BlockRecord
    lease: NodeLease
    disconnect: Callable[[], None] | None
    """Closes the control connection, which ends the node. None if we didn't start the node."""
    task: asyncio.Task[None]
    """Runs `Workload.use`."""
    is_draining_in_ray: bool = False

    def give_notice(self, within_s: float) -> None:
        self.lease.notice.give(within_s)
        if not self.lease.is_ready and not self.task.cancelling():
            self.task.cancel()  # the workload is still starting there, and has no work to finish


class NodeTracker:
    def __init__(self, table: BlockTable, workload: Workload, on_change: Callable[[], None]) -> None:
        self._table = table
        self._workload = workload
        self._on_change = on_change
        self._nodes: set[_LeasedNode] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._wake = asyncio.Event()

    async def handle_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """The driver's end of a control connection. `node_launcher` describes the protocol."""
        block = self._table.blocks.get((await reader.readline()).decode().strip())
        if block is None or block.drain_deadline is not None:
            return
        writer.write(ACCEPTED)
        if not (node_id := (await reader.readline()).decode().strip()) or block.drain_deadline is not None:
            return
        node = self.add(block, node_id, disconnect=writer.close)
        try:
            while await reader.readline():
                self._wake.set()
        finally:
            self._remove(node)

    def add(
        self, block: BlockRecord, node_id: str, placement: Any = None, disconnect: Callable[[], None] | None = None
    ) -> _LeasedNode:
        lease = NodeLease(node_id, placement, self._wake.set)
        self._tasks.add(task := asyncio.create_task(self._run_workload(lease)))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: self._wake.set())
        self._nodes.add(node := _LeasedNode(block, lease, disconnect, task))
        block.nodes.add(node_id)
        return node

    def update_loads(self) -> None:
        loads = dict.fromkeys(self._table.blocks.values(), 0)
        for node in self._nodes:
            loads[node.block] = loads.get(node.block, 0) + self._workload.running_tasks(node.lease)
        for block, load in loads.items():
            block.set_load(load, clock.now())

    def give_notices(self) -> None:
        """Pass each draining block's deadline on to the leases of its nodes."""
        for node in self._nodes:
            if node.block.drain_deadline is not None:
                if not node.lease.notice.given.is_set():
                    self._wake.set()  # so that the next poll drains the node in Ray too
                node.give_notice(node.block.drain_deadline - clock.now())

    async def watch(self) -> None:
        try:
            while True:
                await until_set(self._wake, DRAIN_POLL_S)
                if self._nodes:
                    await self._poll()
                    self._on_change()
        finally:
            await cancel(self._tasks)

    async def _poll(self) -> None:
        # Faults are read first, so that one caused by a drain is always seen together with that drain.
        faults = {node: node.lease.fault for node in self._nodes}
        draining, dead = await asyncio.to_thread(_draining_and_dead_nodes)
        now = clock.now()
        for node in list(self._nodes):
            block, lease = node.block, node.lease
            if lease.is_ready:
                self._table.node_serving(block)
            if lease.node_id in draining:
                node.is_draining_in_ray = True
                self._table.node_draining(block, now + draining[lease.node_id], now)
            if fault := faults.get(node):
                self._table.fail(block, now, fault)
            if lease.node_id in dead or block.is_overdue(now) or (node.disconnect is None and node.task.done()):
                self._remove(node)
        self.give_notices()
        for node in list(self._nodes):
            if node.disconnect and node.block.drain_deadline is not None and not node.is_draining_in_ray:
                node.is_draining_in_ray, left_s = True, max(0.0, node.block.drain_deadline - now)
                with contextlib.suppress(ray.exceptions.RayError):  # if the node has gone, its connection closes
                    deadline = None if left_s == math.inf else time.time() + left_s
                    await asyncio.to_thread(ray_internals.drain, node.lease.node_id, deadline)

    async def _run_workload(self, lease: NodeLease) -> None:
        try:
            await self._workload.run_on(lease)
        except Exception as error:  # one bad node must not end the run
            lease.report_fault(describe(error))

    def _remove(self, node: _LeasedNode) -> None:
        if node in self._nodes:
            self._nodes.remove(node)
            if node.lease.is_ready:
                self._table.node_serving(node.block)
            self._table.node_left(node.block, node.lease.node_id, clock.now())
            node.give_notice(0)
            if node.disconnect:
                node.disconnect()
            self.give_notices()
            self._on_change()


def _draining_and_dead_nodes() -> tuple[dict[str, float], set[str]]:
    return seconds_to_drain(), {row["NodeID"] for row in ray.nodes() if not row["Alive"]}
