"""A name for some rows of the store, small enough to pass around in their place."""

from collections.abc import Iterable

import msgspec


class BatchMeta(msgspec.Struct, frozen=True):
    """Rows in order, kept as columns. A row's id is never used again, so a stale one can't reach another row."""

    rows: list[int] = []
    units: list[int] = []
    """The storage unit of each row."""
    fields: list[str] = []
    """The fields that reading it gives."""
    task_name: str | None = None
    """Under which the rows are leased, if they came from `get_meta`."""

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, indexes: Iterable[int] | None = None, *, fields: Iterable[str] | None = None) -> "BatchMeta":
        """Some of the rows, by their place in this batch, or other fields of them."""
        places = range(len(self)) if indexes is None else list(indexes)
        names = self.fields if fields is None else list(fields)
        return BatchMeta([self.rows[i] for i in places], [self.units[i] for i in places], names, self.task_name)

    @staticmethod
    def concat(parts: "Iterable[BatchMeta]") -> "BatchMeta":
        """The rows of all the parts, with the fields and task name of the first."""
        parts = list(parts)
        rows, units = [row for part in parts for row in part.rows], [unit for part in parts for unit in part.units]
        return BatchMeta(rows, units, parts[0].fields, parts[0].task_name) if parts else BatchMeta()

    def places_by_unit(self) -> dict[int, list[int]]:
        places: dict[int, list[int]] = {}
        for place, unit in enumerate(self.units):
            places.setdefault(unit, []).append(place)
        return places
