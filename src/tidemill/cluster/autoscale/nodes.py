"""The nodes of the blocks, from their arrival to their departure: it hands each to the tenant, and gives notice.

A node's tether tells at once that it has come or gone. Ray has no event for a drain, so that is looked for.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray

from tidemill.cluster.autoscale.block_table import LEAVING_S, BlockTable, Entry
from tidemill.cluster.autoscale.lease import LOOK_S, NodeLease, Workload
from tidemill.cluster.autoscale.node_launcher import WELCOME
from tidemill.cluster.runtime import ray_internals
from tidemill.cluster.state import seconds_to_drain
from tidemill.core.user_code import describe
from tidemill.core.waiting import cancel, until_set


@dataclass(eq=False)
class _Member:
    entry: Entry
    site: NodeLease
    hang_up: Callable[[], None] | None
    """Ends the node. None where the node is not ours."""
    tenancy: asyncio.Task[None]
    is_marked: bool = False


class Members:
    def __init__(self, roster: BlockTable, tenant: Workload, on_change: Callable[[], None]) -> None:
        self._roster = roster
        self._tenant = tenant
        self._on_change = on_change
        self._members: set[_Member] = set()
        self._tenancies: set[asyncio.Task[None]] = set()
        self._news = asyncio.Event()

    async def hold_tether(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        entry = self._roster.entries.get((await reader.readline()).decode().strip())
        if entry is None or entry.leave_by is not None:
            return
        writer.write(WELCOME)
        if not (node := (await reader.readline()).decode().strip()) or entry.leave_by is not None:
            return
        member = self.admit(entry, node, hang_up=writer.close)
        try:
            while await reader.readline():
                self._news.set()
        finally:
            self._lose(member)

    def admit(
        self, entry: Entry, node: str, placement: Any = None, hang_up: Callable[[], None] | None = None
    ) -> _Member:
        site = NodeLease(node, placement, self._news.set)
        self._tenancies.add(tenancy := asyncio.create_task(self._lend(site)))
        tenancy.add_done_callback(self._tenancies.discard)
        tenancy.add_done_callback(lambda _: self._news.set())
        self._members.add(member := _Member(entry, site, hang_up, tenancy))
        entry.nodes.add(node)
        return member

    def note_load(self) -> None:
        loads = dict.fromkeys(self._roster.entries.values(), 0)
        for member in self._members:
            loads[member.entry] = loads.get(member.entry, 0) + self._tenant.running_tasks(member.site)
        for entry, load in loads.items():
            self._roster.note_load(entry, load, time.monotonic())

    def give_notice(self) -> None:
        """To the sites of every block that leaves."""
        for member in self._members:
            if member.entry.leave_by is not None:
                if not member.site.notice.given.is_set():
                    self._news.set()  # for its node to be marked
                _give(member, member.entry.leave_by - time.monotonic())

    async def watch(self) -> None:
        try:
            while True:
                await until_set(self._news, LOOK_S)
                if self._members:
                    await self._look()
                    self._on_change()
        finally:
            await cancel(self._tenancies)

    async def _look(self) -> None:
        # Faults are read first: one that a drain has caused is then sure to be seen with that drain.
        faults = {member: member.site.fault for member in self._members}
        draining, dead = await asyncio.to_thread(_drains_and_deaths)
        roster, now = self._roster, time.monotonic()
        for member in list(self._members):
            entry, site = member.entry, member.site
            if site.serves:
                roster.serves(entry)
            if site.node in draining:
                member.is_marked = True
                roster.node_drains(entry, now + draining[site.node], now)
            if fault := faults.get(member):
                roster.fail(entry, now, fault)
            is_overdue = entry.leave_by is not None and now >= entry.leave_by + LEAVING_S
            if site.node in dead or is_overdue or (member.hang_up is None and member.tenancy.done()):
                self._lose(member)
        self.give_notice()
        for member in list(self._members):
            if member.hang_up and member.entry.leave_by is not None and not member.is_marked:
                member.is_marked, left_s = True, max(0.0, member.entry.leave_by - now)
                with contextlib.suppress(ray.exceptions.RayError):  # if the node has gone, its tether will tell
                    deadline = None if left_s == math.inf else time.time() + left_s
                    await asyncio.to_thread(ray_internals.drain, member.site.node, deadline)

    async def _lend(self, site: NodeLease) -> None:
        try:
            await self._tenant.use(site)
        except Exception as error:  # one bad node must not end the run
            site.report_fault(describe(error))

    def _lose(self, member: _Member) -> None:
        if member in self._members:
            self._members.remove(member)
            if member.site.serves:
                self._roster.serves(member.entry)
            self._roster.node_left(member.entry, member.site.node, time.monotonic())
            _give(member, 0)
            if member.hang_up:
                member.hang_up()
            self.give_notice()
            self._on_change()


def _give(member: _Member, within_s: float) -> None:
    member.site.notice.give(within_s)
    if not member.site.serves and not member.tenancy.cancelling():
        member.tenancy.cancel()  # it is still moving in, and has no work to finish


def _drains_and_deaths() -> tuple[dict[str, float], set[str]]:
    return seconds_to_drain(), {row["NodeID"] for row in ray.nodes() if not row["Alive"]}
