"""The leases of one task name on the rows of one step. No I/O and no clock.

A row is in exactly one state: new, assigned to a rank that has yet to ask, leased, or finished. It is finished at most
once, and only under its current lease. Finding a batch takes time proportional to the size of the batch, and not to the
number of rows in the store.
"""

from collections import Counter, deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, filterfalse, islice, repeat

import msgspec

from tidemill.core.errors import listing, quote
from tidemill.store.controller.balance import balance
from tidemill.store.controller.row_table import RowTable
from tidemill.store.errors import StaleRowsError
from tidemill.store.meta import pick, positions_by_key
from tidemill.store.protocol.wire import RowQuery

Group = list[int]

_ASSIGNED = 0
"""Stands for the lease number of a row that is assigned to a rank, and not yet leased."""
_IDLE_QUEUES = 16


@dataclass(slots=True)
class RowLease:
    number: int
    holder: tuple[bytes, int]
    """The peer, and the number of its request."""
    query: RowQuery | None
    groups: list[Group]
    open: set[int]
    """The rows that have not been acknowledged, released or cleared."""


class _ReadyQueue:
    """The new rows that match one kind of query. It is a cache, and can be dropped at any time."""

    def __init__(self, rows: Iterable[int]) -> None:
        self.unseen = deque(rows)
        self.ready: set[int] = set()
        """The rows in `incomplete` and `complete`."""
        self.incomplete: dict[Hashable, Group] = {}
        self.complete: deque[Group] = deque()

    def rescan(self, first: Sequence[int] = ()) -> None:
        """Mark the ready rows as unseen again, behind the rows of `first`."""
        self.unseen.extendleft(reversed([*first, *chain(*self.complete, *self.incomplete.values())]))
        self.ready, self.incomplete, self.complete = set(), {}, deque()


class TaskLeases:
    def __init__(self, name: str, table: RowTable) -> None:
        self.leases: dict[int, RowLease] = {}
        self._name = name
        self._table = table
        self._taken: dict[int, int] = {}
        """The lease number of each row that is not new."""
        self._queues: dict[Hashable, _ReadyQueue] = {}
        self._partial_groups: dict[int, set[int]] = {}
        """For each row of a requeued group, the rows left in that group. Together they count as a complete group."""
        self._split: RowQuery | None = None
        """The query for which rows have been split among ranks, into `_shares`."""
        self._shares: dict[int, deque[list[Group]]] = {}
        self._unreported = set(table.lost)

    def on_fields_written(self, rows: Sequence[int]) -> None:
        """These rows are new, or have gained a field."""
        for key, queue in list(self._queues.items()):
            queue.unseen.extend(rows)
            if len(queue.unseen) > 2 * len(self._table.rows) + 1000:  # no consumer uses this queue any more
                del self._queues[key]

    def on_rows_lost(self, rows: Sequence[int]) -> None:
        self._unreported.update(rows)
        self._withdraw(rows)

    def on_rows_cleared(self, rows: Sequence[int]) -> None:
        self._withdraw(rows)
        self._unreported.difference_update(rows)
        numbers = list(map(self._taken.pop, rows, repeat(_ASSIGNED)))
        for lease, cleared in self._by_lease(rows, numbers):
            self._close(lease, cleared)

    def lease(self, query: RowQuery, number: int, holder: tuple[bytes, int]) -> list[int] | None:
        self._end_other_split(query)
        groups = self._take_share(query) if query.ranks > 1 else self._take_groups(query)
        return None if groups is None else self._grant(RowLease(number, holder, query, groups, set()))

    def candidates(self, query: RowQuery) -> list[int] | None:
        """Every row that matches the query, or None if there are too few for a batch."""
        self._end_other_split(query)
        if len(self._fill(query, query.count).complete) < query.count:
            return None
        return [row for (row,) in self._fill(query, len(self._table.rows)).complete]

    def claim(self, rows: list[int], number: int, holder: tuple[bytes, int]) -> list[int] | None:
        if len(set(rows)) < len(rows) or any(row in self._taken or row not in self._table.rows for row in rows):
            return None
        self._withdraw(rows)
        return self._grant(RowLease(number, holder, None, [[row] for row in rows], set()))

    def finish(self, rows: Sequence[int], numbers: Sequence[int]) -> None:
        """Acknowledge all of the rows or none. Idempotent."""
        for row, number in zip(rows, numbers, strict=True):
            if number == _ASSIGNED or self._taken.get(row) != number:
                exists = row in self._table.rows or row in self._table.lost
                cause = f"is no longer leased to this consumer of {quote(self._name)}" if exists else "has been cleared"
                raise StaleRowsError(f"Row {row} {cause}, so none was acknowledged. `release` gives back any others.")
        for lease, finished in self._by_lease(rows, numbers):
            self._close(lease, finished)

    def release(self, rows: Sequence[int], numbers: Sequence[int]) -> int:
        """Requeue the rows that are still under these leases. Returns how many there were."""
        return sum(self.give_back(lease, held & lease.open) for lease, held in self._by_lease(rows, numbers))

    def give_back(self, lease: RowLease, rows: set[int]) -> int:
        self._unreported |= rows & self._table.lost
        groups = [rest for group in lease.groups if (rest := [row for row in group if row in rows])]
        if groups and lease.query and lease.query.ranks > 1 and _split_key(lease.query) == self._split:
            self._taken.update(dict.fromkeys(rows, _ASSIGNED))
            self._shares.setdefault(lease.query.rank, deque()).appendleft(groups)
        elif groups:
            self._requeue(groups, lease.query)
        self._close(lease, rows)
        return sum(map(len, groups))

    def unreported_losses(self) -> list[int]:
        """Lost rows that this task name will never get. Each is returned once."""
        rows = sorted(row for row in self._unreported if self._taken.get(row, _ASSIGNED) == _ASSIGNED)
        self._unreported.clear()
        return rows

    def shortfall(self, query: RowQuery) -> str:
        """Explain why there is no batch, for the message of a timeout."""
        table, wanted = self._table, query.count * query.ranks
        queue = self._fill(query, len(table.rows))
        # A polling consumer has usually taken all the other rows. Avoid scanning them in that case.
        all_new_are_ready = not table.lost and len(queue.ready) + len(self._taken) == len(table.rows)
        new = queue.ready if all_new_are_ready else set(filterfalse(self._taken.__contains__, table.rows))
        lacking = Counter({name: len(new.difference(table.sizes.get(name, {}))) for name in query.fields})
        is_bounded = query.min_version is not None or query.max_version is not None
        leased = sum(len(lease.open) for lease in self.leases.values())
        reasons = {f"lack {quote(name)}": number for name, number in lacking.most_common(20)} | {
            "are of other policy versions": sum(
                not _in_version_range(table.rows[row].version, query) for row in new if is_bounded
            ),
            f"are in groups of fewer than {query.group_size}": sum(map(len, queue.incomplete.values())),
            "are leased": leased,
            "are finished or another rank's": max(0, len(table.rows) - len(new) - leased),
            "were lost with a unit": len(table.lost),
        }
        ready = sum(map(len, queue.complete))
        parts = [f"{ready} of {wanted} rows of step {table.step} are ready for {quote(self._name)}"]
        parts += [f"{number} {reason}" for reason, number in reasons.items() if number]
        names = [name for name, sizes in table.sizes.items() if sizes]
        return f"{'; '.join(parts)}. " + (f"The step's fields are {listing(names)}." if names else "The step is empty.")

    def _take_groups(self, query: RowQuery) -> list[Group] | None:
        wanted = query.count // query.group_size * query.ranks
        if len((queue := self._fill(query, wanted)).complete) < wanted:
            return None
        groups = sorted(queue.complete.popleft() for _ in range(wanted))
        queue.ready.difference_update(rows := list(chain.from_iterable(groups)))
        self._withdraw(rows)
        return groups

    def _take_share(self, query: RowQuery) -> list[Group] | None:
        rows = self._table.rows
        while waiting := self._shares.get(query.rank):
            if groups := [rest for group in waiting.popleft() if (rest := [row for row in group if row in rows])]:
                return groups
        if (taken := self._take_groups(query)) is None:
            return None
        self._split = _split_key(query)
        self._taken.update(dict.fromkeys(chain.from_iterable(taken), _ASSIGNED))
        tokens = [sum(self._table.length(row, query.token_field) for row in group) for group in taken]
        for rank, positions in enumerate(balance(tokens, query.ranks)):
            self._shares.setdefault(rank, deque()).append([taken[position] for position in positions])
        return self._shares[query.rank].popleft()

    def _end_other_split(self, query: RowQuery) -> None:
        """Requeue the shares of a split for a different query, since its ranks might never ask for them."""
        if self._split and _split_key(query) != self._split:
            shares = [share for waiting in self._shares.values() for share in waiting]
            self._requeue(chain.from_iterable(shares), self._split)
            self._split, self._shares = None, {}

    def _fill(self, query: RowQuery, wanted: int) -> _ReadyQueue:
        """Scan unseen rows until the query's queue has `wanted` complete groups."""
        rows, taken, size = self._table.rows, self._taken, query.group_size
        key = (query.fields, query.min_version, query.max_version, size)
        if (queue := self._queues.pop(key, None)) is None:
            # Evict the least recently used queues. One that a consumer waits on has no unseen rows, so it stays.
            for idle in [each for each, other in self._queues.items() if other.unseen][:-_IDLE_QUEUES]:
                del self._queues[idle]
            queue = _ReadyQueue(filterfalse(taken.__contains__, rows) if taken else rows)
        self._queues[key] = queue

        while queue.unseen and (missing := wanted - len(queue.complete)) > 0:
            popped = [queue.unseen.popleft() for _ in range(min(missing, len(queue.unseen)))]
            seen: Iterable[int] = dict.fromkeys(popped)
            for name in query.fields:
                seen = filter(self._table.sizes.get(name, {}).__contains__, seen)
            matching = [row for row in seen if row not in taken and row not in queue.ready]
            if query.min_version is not None or query.max_version is not None:
                matching = [row for row in matching if _in_version_range(rows[row].version, query)]
            queue.ready.update(matching)
            if size == 1:
                queue.complete.extend([[row] for row in matching])
                continue
            for row in matching:
                group_key, needed = self._group_of(row, size)
                queue.incomplete.setdefault(group_key, []).append(row)
                if len(queue.incomplete[group_key]) == needed:
                    queue.complete.append(sorted(queue.incomplete.pop(group_key)))
        return queue

    def _group_of(self, row: int, size: int) -> tuple[Hashable, int]:
        """The key of the row's group, and the number of rows that make it complete."""
        if row in self._partial_groups:
            return ("partial", id(self._partial_groups[row])), len(self._partial_groups[row])
        info = self._table.rows[row]
        if info.group is None:
            return (info.first, (row - info.first) // size, "neighbours"), size
        return info.group, size

    def _grant(self, lease: RowLease) -> list[int]:
        rows = list(chain.from_iterable(lease.groups))
        lease.open.update(rows)
        self._taken.update(dict.fromkeys(rows, lease.number))
        self.leases[lease.number] = lease
        return rows

    def _by_lease(self, rows: Sequence[int], numbers: Sequence[int]) -> list[tuple[RowLease, set[int]]]:
        by_number = positions_by_key(numbers).items() if self.leases else ()
        return [(self.leases[number], set(pick(rows, at))) for number, at in by_number if number in self.leases]

    def _close(self, lease: RowLease, rows: set[int]) -> None:
        lease.open -= rows
        if not lease.open:
            self.leases.pop(lease.number, None)

    def _requeue(self, groups: Iterable[Group], query: RowQuery | None) -> None:
        """Make these rows new again, at the front of the queues."""
        requeued: list[int] = []
        for group in groups:
            requeued += (rest := [row for row in group if row in self._table.rows])
            if query and query.group_size > 1:
                self._partial_groups.update(zip(rest, repeat(set(rest))))
            for row in group:
                self._taken.pop(row, None)
        for queue in self._queues.values():
            queue.rescan(requeued)

    def _withdraw(self, rows: Sequence[int]) -> None:
        """Remove rows that are no longer available from the queues."""
        touched = list(rows)
        for row in rows if self._partial_groups else ():
            (partial_group := self._partial_groups.pop(row, set())).discard(row)
            touched += islice(partial_group, 1)
        for queue in self._queues.values():
            if queue.ready and not queue.ready.isdisjoint(touched):
                queue.rescan()


def _in_version_range(version: int, query: RowQuery) -> bool:
    too_old = query.min_version is not None and version < query.min_version
    return not too_old and (query.max_version is None or version <= query.max_version)


def _split_key(query: RowQuery) -> RowQuery:
    """The part of a query that all the ranks of one split have in common."""
    fields = tuple(sorted(query.fields))
    return msgspec.structs.replace(query, fields=fields, rank=0, min_version=None, max_version=None)
