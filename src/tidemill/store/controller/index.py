"""A controller's index: which rows exist, which units hold them, and who has consumed them. No I/O and no clock.

A put changes nothing that a consumer can see until it is committed. `held_bytes` always counts exactly the committed
cells and the puts in progress.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, count, repeat
from typing import Any, NamedTuple

from tidemill.store.controller.leases import TaskLeases
from tidemill.store.controller.row_table import RowInfo, RowTable
from tidemill.store.errors import LostRowsError, StaleRowsError, StoreError, UnavailableError
from tidemill.store.meta import pick, positions_by_key
from tidemill.store.protocol import wire
from tidemill.store.protocol.wire import ReplyHeader, Sizes

ROW_BYTES = 64
"""The bytes that a row is charged on top of its values, so that empty rows also fill the store."""

_SPREAD_BYTES = 32 * 2**20


@dataclass(slots=True)
class StepState:
    table: RowTable
    tasks: dict[str, TaskLeases] = field(default_factory=dict)
    changed: int = 0
    """Increases whenever more rows may have become available to consumers."""

    def task(self, name: str) -> TaskLeases:
        if name not in self.tasks:
            self.tasks[name] = TaskLeases(name, self.table)
        return self.tasks[name]


class UnitPart(NamedTuple):
    """One unit's share of a put."""

    rows: list[int]
    sizes: Sizes
    charge: int


class PendingPut(NamedTuple):
    put: wire.Put
    block: int
    rows: list[int]
    units: list[int]
    parts: dict[int, UnitPart]


def charge(put: wire.Put, rows: int, size: int) -> int:
    """The capacity that `rows` rows of a put use, if their values have `size` bytes."""
    return size + (ROW_BYTES * rows if put.rows is None else 0)


class Index:
    def __init__(self, units: int, share_bytes: int, controller: int = 0, controllers: int = 1) -> None:
        self.unit_bytes = [0] * units
        self.unit_rows = [0] * units
        self.dead: set[int] = set()
        self.redelivered = 0
        self.steps: dict[int, StepState] = {}
        self._spread_bytes = min(_SPREAD_BYTES, share_bytes // 2)
        # Row ids and block numbers never collide with those of the other controllers.
        self._next_row = controller * 2**48
        self._numbers = count(controllers + controller, controllers)

    @property
    def held_bytes(self) -> int:
        return sum(self.unit_bytes)

    def check(self, put: wire.Put) -> None:
        """Raise if the put is invalid, regardless of the free capacity."""
        for column in (put.rows, put.groups, put.versions):
            if isinstance(column, list) and len(column) != put.count:
                raise StoreError(f"The put has {put.count} rows, but describes {len(column)}.")
        table = self._step(put.step).table
        if put.rows is not None:
            if len(set(put.rows)) < put.count:
                raise StoreError("A put may name each row only once.")
            table.check_rows(put.rows)
        elif not self._usable_units(put):
            raise UnavailableError("Every storage unit has died, or can't be reached.")
        table.check_types(put.types)

    def begin(self, put: wire.Put, sizes: Sizes, *, inline: bool = False) -> PendingPut:
        """Assign the put's rows to units. An `inline` put carries its values, so it must go to a single unit."""
        self.check(put)
        step = self._step(put.step)
        if put.rows is None:
            rows, units = list(range(self._next_row, self._next_row + put.count)), self._place(put, sizes, inline)
            self._next_row += put.count
        else:
            rows, units = put.rows, [step.table.rows[row].unit for row in put.rows]
        positions, parts = positions_by_key(units), {}
        if inline and len(positions) > 1:
            raise StoreError("A put that brings its values must be for one unit.")
        for unit, selected in positions.items():
            unit_sizes = [pick(column, selected) for column in sizes]
            parts[unit] = UnitPart(
                pick(rows, selected), unit_sizes, charge(put, len(selected), sum(map(sum, unit_sizes)))
            )
            self.unit_bytes[unit] += parts[unit].charge
        self.steps[put.step] = step
        step.table.begin_writing(put.types)
        return PendingPut(put, next(self._numbers), rows, units, parts)

    def verify(self, pending: PendingPut) -> None:
        """Raise if the put can no longer be committed in full."""
        if pending.put.rows is not None:
            self.steps[pending.put.step].table.check_rows(pending.rows)
        elif not self.dead.isdisjoint(pending.parts):
            raise LostRowsError("A storage unit died during the put.")

    def commit(self, pending: PendingPut) -> None:
        """Added fields skip rows that are gone by now, as if those had been removed just after the put."""
        put, step = pending.put, self.steps[pending.put.step]
        table = step.table
        if put.rows is None:
            self._add_rows(pending, table)
        for unit, part in pending.parts.items():
            for name, sizes in zip(put.types, part.sizes, strict=True):
                cells: Any = zip(part.rows, sizes, strict=True)
                if put.rows is not None:
                    cells = {row: size for row, size in cells if row in table.rows}
                    replaced = sum(map(table.sizes[name].get, cells, repeat(0)))
                    self.unit_bytes[unit] -= replaced + sum(sizes) - sum(cells.values())
                table.sizes[name].update(cells)
        for task in step.tasks.values():
            task.on_fields_written(pending.rows)
        step.changed = next(self._numbers)
        table.end_writing(put.types)
        if put.rows is not None:
            self._prune(put.step)

    def abort(self, pending: PendingPut) -> None:
        for unit, part in pending.parts.items():
            self.unit_bytes[unit] -= part.charge
        self.steps[pending.put.step].table.end_writing(pending.put.types)
        self._prune(pending.put.step)

    def lease(self, call: wire.Lease, holder: tuple[bytes, int]) -> ReplyHeader | None:
        """Returns None while there is no batch. In that case lost rows raise an error, once for each task name."""
        if (step := self.steps.get(call.step)) is None:
            return None
        task, number = step.task(call.task_name), next(self._numbers)
        if rows := task.lease(call.query, number, holder):
            return ReplyHeader(rows=rows, units=[step.table.rows[row].unit for row in rows], number=number)
        self._report_losses(step, task)
        return None

    def offer(self, call: wire.Offer) -> wire.Response | None:
        if (step := self.steps.get(call.step)) is None:
            return None
        task, table = step.task(call.task_name), step.table
        if step.changed <= call.after or not (rows := task.candidates(call.query)):
            self._report_losses(step, task)
            return None
        rows = rows[: max(call.query.count, min(wire.MAX_ROWS, wire.MAX_CELLS // len(call.query.fields)))]
        info = [table.rows[row] for row in rows]
        lengths = wire.pack_table([table.length(row, name) for row in rows] for name in call.query.fields)
        groups, versions = [each.group for each in info], [each.version for each in info]
        return wire.Response(ReplyHeader(rows=rows, groups=groups, versions=versions, number=step.changed), [lengths])

    def claim(self, call: wire.Claim, holder: tuple[bytes, int]) -> ReplyHeader:
        step, number = self._step(call.step), next(self._numbers)
        if not step.task(call.task_name).claim(call.rows, number, holder):
            raise StaleRowsError("Some of these rows are no longer available.")
        return ReplyHeader(rows=call.rows, units=[step.table.rows[row].unit for row in call.rows], number=number)

    def shortfall(self, call: wire.Lease) -> str:
        return self._step(call.step).task(call.task_name).shortfall(call.query)

    def settle(self, call: wire.Settle) -> None:
        step = self._step(call.step)
        if len(call.rows) != len(call.leases):
            raise StoreError("Each row needs its lease.")
        if call.finished:
            step.task(call.task_name).finish(call.rows, call.leases)
        else:
            self._count_redelivered(step, step.task(call.task_name).release(call.rows, call.leases))

    def revoke(self, peer: bytes, request: int | None = None) -> None:
        """End a peer's leases, or only the one that it got with this request."""
        for step, task in self._tasks():
            for lease in reversed([lease for lease in task.leases.values() if lease.holder[0] == peer]):
                if request in (None, lease.holder[1]):
                    self._count_redelivered(step, task.give_back(lease, set(lease.open)))

    def clear(self, number: int, rows: Sequence[int] | None) -> dict[int, wire.Drop]:
        """Forget a step, or those of `rows` that it still has. Returns what each unit must drop."""
        step = self._step(number)
        table = step.table
        rows = [*table.rows, *table.lost] if rows is None else list(dict.fromkeys(rows))
        for task in step.tasks.values():
            task.on_rows_cleared(rows)
        table.lost.difference_update(rows)
        fields, by_unit = list(table.types), self._remove(table, [row for row in rows if row in table.rows])
        self._prune(number)
        return {unit: wire.Drop(part, fields) for unit, part in by_unit.items()}

    def lose_unit(self, unit: int) -> None:
        self.dead.add(unit)
        for step in self.steps.values():
            rows = [row for row, info in step.table.rows.items() if info.unit == unit]
            self._remove(step.table, rows)
            step.table.lost.update(rows)
            for task in step.tasks.values():
                task.on_rows_lost(rows)

    def leased_rows(self) -> int:
        return sum(len(lease.open) for _, task in self._tasks() for lease in task.leases.values())

    def _step(self, number: int) -> StepState:
        """An empty step is not stored, so an unknown number gives a temporary one."""
        return self.steps.get(number) or StepState(RowTable(number))

    def _tasks(self) -> Iterator[tuple[StepState, TaskLeases]]:
        return ((step, task) for step in self.steps.values() for task in step.tasks.values())

    def _usable_units(self, put: wire.Put) -> list[int]:
        return [unit for unit in range(len(self.unit_bytes)) if unit not in self.dead and unit not in put.avoid]

    def _place(self, put: wire.Put, sizes: Sizes, inline: bool) -> list[int]:
        """New rows go to the emptiest unit. The rows of a large put are spread over all the units."""
        usable = sorted(self._usable_units(put), key=self.unit_bytes.__getitem__)
        if inline or (size := sum(map(sum, sizes))) <= self._spread_bytes:
            return usable[:1] * put.count
        *starts, _ = accumulate(map(sum, zip(*sizes, strict=True)), initial=0)
        return [usable[min(start * len(usable) // size, len(usable) - 1)] for start in starts]

    def _add_rows(self, pending: PendingPut, table: RowTable) -> None:
        put, first = pending.put, pending.rows[0]
        if put.groups is None and isinstance(put.versions, int):
            shared = {unit: RowInfo(unit, first, None, put.versions) for unit in pending.parts}
            info = map(shared.__getitem__, pending.units)
        else:
            versions = repeat(put.versions) if isinstance(put.versions, int) else put.versions
            info = map(RowInfo, pending.units, repeat(first), put.groups or repeat(None), versions)
        table.rows.update(zip(pending.rows, info, strict=True))
        for unit, part in pending.parts.items():
            self.unit_rows[unit] += len(part.rows)

    def _remove(self, table: RowTable, rows: list[int]) -> dict[int, list[int]]:
        positions = positions_by_key([table.rows.pop(row).unit for row in rows])
        by_unit = {unit: pick(rows, selected) for unit, selected in positions.items()}
        for unit, part in by_unit.items():
            values = sum(sum(map(sizes.pop, part, repeat(0))) for sizes in table.sizes.values())
            self.unit_bytes[unit] -= values + ROW_BYTES * len(part)
            self.unit_rows[unit] -= len(part)
        return by_unit

    def _prune(self, number: int) -> None:
        if step := self.steps.get(number):
            step.table.forget_unused_fields()
            if not (step.table.types or step.table.lost):
                del self.steps[number]

    def _count_redelivered(self, step: StepState, rows: int) -> None:
        if rows:
            self.redelivered += rows
            step.changed = next(self._numbers)

    def _report_losses(self, step: StepState, task: TaskLeases) -> None:
        if rows := task.unreported_losses():
            raise step.table.lost_error(rows)
