"""Which fields of which rows are ready, and who has had them. No I/O and no clock.

A field is visible only once it has been committed. For each task name, a row is new, leased or acknowledged, and
only ever moves forward through those.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count, islice

from tidemill.core.errors import listing
from tidemill.store.meta import BatchMeta
from tidemill.store.wire import FieldType, StaleRowsError, StoreError


@dataclass(slots=True)
class _Row:
    step: int
    unit: int
    size: int = 0
    ready: set[str] = field(default_factory=set)
    leased: set[str] = field(default_factory=set)


@dataclass
class _Step:
    rows: dict[int, _Row] = field(default_factory=dict)
    types: dict[str, FieldType] = field(default_factory=dict)
    new: dict[str, dict[int, _Row]] = field(default_factory=dict)
    """For each task name that has asked, the rows that it hasn't had."""


class Index:
    def __init__(self, units: int, capacity_bytes: int) -> None:
        self._capacity_bytes = capacity_bytes
        self._unit_bytes = [0] * units
        self._rows: dict[int, _Row] = {}
        self._steps: dict[int, _Step] = {}
        self._ids = count()

    def reserve(self, step: int, types: dict[str, FieldType], sizes: Sequence[int]) -> BatchMeta:
        """New rows, together on the emptiest unit."""
        self._check({step}, types, sizes)
        unit = self._unit_bytes.index(min(self._unit_bytes))
        home = self._steps.setdefault(step, _Step())
        rows = {next(self._ids): _Row(step, unit) for _ in sizes}
        for table in (self._rows, home.rows, *home.new.values()):
            table.update(rows)
        return self._charge(list(rows), types, sizes)

    def reserve_more(self, ids: Sequence[int], types: dict[str, FieldType], sizes: Sequence[int]) -> BatchMeta:
        """Room for more fields of rows that exist."""
        if len(sizes) != len(ids):
            raise StoreError(f"There are values for {len(sizes)} rows, but the metadata names {len(ids)}.")
        rows = self._find(ids)
        if written := {name for row in rows for name in row.ready.intersection(types)}:
            raise StoreError(f"These rows already have {listing(sorted(written))}. A field is written once.")
        self._check({row.step for row in rows}, types, sizes)
        return self._charge(ids, types, sizes)

    def commit(self, ids: Sequence[int], fields: Sequence[str]) -> None:
        for row in self._find(ids):
            row.ready.update(fields)

    def lease(self, step: int, fields: Sequence[str], wanted: int, task_name: str) -> BatchMeta | None:
        """The first `wanted` rows that have all the fields and are new to the task name, if there are so many."""
        new = self._new(step, task_name)
        ids = list(islice((id_ for id_, row in new.items() if row.ready.issuperset(fields)), wanted))
        if len(ids) < wanted:
            return None
        for id_ in ids:
            new.pop(id_).leased.add(task_name)
        return self._meta(ids, fields, task_name)

    def shortfall(self, step: int, fields: Sequence[str], wanted: int, task_name: str) -> str:
        """Why `lease` gives nothing."""
        rows = self._new(step, task_name).values()
        ready = sum(row.ready.issuperset(fields) for row in rows)
        lacking = Counter(name for row in rows for name in fields if name not in row.ready)
        parts = [f'{ready} of {wanted} rows of step {step} are ready for "{task_name}"']
        parts += [f'{number} lack "{name}"' for name, number in lacking.items()]
        return f"{'; '.join(parts)}. The step's fields are {listing(self._steps.get(step, _Step()).types)}."

    def acknowledge(self, ids: Sequence[int], task_name: str) -> None:
        rows = self._find(ids)
        if not all(task_name in row.leased for row in rows):
            raise StaleRowsError(f'Some of these rows are not leased to "{task_name}".')
        for row in rows:
            row.leased.discard(task_name)

    def clear(self, step: int | None, ids: Sequence[int]) -> BatchMeta:
        """Forget a whole step, and those of `ids` that are still there. Returns what was forgotten."""
        of_step = self._steps[step].rows if step in self._steps else {}
        cleared = self._meta([id_ for id_ in dict.fromkeys([*of_step, *ids]) if id_ in self._rows], [])
        for id_ in cleared.rows:
            row = self._rows.pop(id_)
            self._unit_bytes[row.unit] -= row.size
            home = self._steps[row.step]
            for table in (home.rows, *home.new.values()):
                table.pop(id_, None)
            if not home.rows:
                del self._steps[row.step]
        return cleared

    def _check(self, steps: set[int], types: dict[str, FieldType], sizes: Sequence[int]) -> None:
        if not sizes or min(sizes) < 0:
            raise StoreError("A put needs at least one row.")
        if sum(sizes) > self._capacity_bytes - (held := sum(self._unit_bytes)):
            raise StoreError(
                f"The store holds {held:,} of at most {self._capacity_bytes:,} bytes, and has no room for "
                f"{sum(sizes):,} more. Clear rows, or raise capacity_bytes."
            )
        for step in steps & self._steps.keys():
            for name, given in types.items():
                if (known := self._steps[step].types.get(name, given)) != given:
                    raise StoreError(f'Field "{name}" holds {known} in step {step}, and can\'t take {given}.')

    def _charge(self, ids: Sequence[int], types: dict[str, FieldType], sizes: Sequence[int]) -> BatchMeta:
        for row, size in zip(self._find(ids), sizes, strict=True):
            row.size += size
            self._unit_bytes[row.unit] += size
            self._steps[row.step].types.update(types)
        return self._meta(ids, list(types))

    def _new(self, step: int, task_name: str) -> dict[int, _Row]:
        home = self._steps.get(step, _Step())
        if task_name not in home.new:
            home.new[task_name] = dict(home.rows)
        return home.new[task_name]

    def _find(self, ids: Sequence[int]) -> list[_Row]:
        try:
            return [self._rows[id_] for id_ in ids]
        except KeyError as missing:
            raise StaleRowsError(f"Row {missing} has been cleared.") from None

    def _meta(self, ids: Sequence[int], fields: Sequence[str], task_name: str | None = None) -> BatchMeta:
        return BatchMeta(list(ids), [self._rows[id_].unit for id_ in ids], list(fields), task_name)
