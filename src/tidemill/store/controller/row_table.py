"""The rows of one step, and which fields each of them has."""

from collections.abc import Iterable
from typing import NamedTuple

from tidemill.core.errors import quote
from tidemill.store.errors import LostRowsError, StaleRowsError, StoreError
from tidemill.store.protocol.wire import MAX_FIELDS, FieldType


class RowInfo(NamedTuple):
    unit: int
    first: int
    """The id of the first row of the same put."""
    group: str | int | None
    version: int


class TypeConflict(StoreError):
    """Carries the step's field types, since the client may be able to encode its rows again to match them."""

    def __init__(self, message: str, types: dict[str, FieldType]) -> None:
        super().__init__(message)
        self.types = types


class RowTable:
    def __init__(self, step: int) -> None:
        self.step = step
        self.rows: dict[int, RowInfo] = {}
        self.lost: set[int] = set()
        self.sizes: dict[str, dict[int, int]] = {}
        """For each field, the cell size of each row that has it."""
        self.types: dict[str, FieldType] = {}
        """The types of the committed fields, and of those that are being written."""
        self._writing: dict[str, int] = {}

    def check_types(self, types: dict[str, FieldType]) -> None:
        if types.items() <= self.types.items():
            return
        for name, given in types.items():
            if (known := self.types.get(name, given)) != given:
                message = f"Field {quote(name)} holds {known} in step {self.step}, and can't take {given}."
                raise TypeConflict(message, dict(self.types))
        if len(self.types.keys() | types.keys()) > MAX_FIELDS:
            raise StoreError(f"A step may have at most {MAX_FIELDS:,} fields.")

    def check_rows(self, rows: Iterable[int]) -> None:
        if gone := [row for row in rows if row not in self.rows]:
            if not self.lost.issuperset(gone):
                raise StaleRowsError(f"Row {next(row for row in gone if row not in self.lost)} has been cleared.")
            raise self.lost_error(gone)

    def lost_error(self, rows: list[int]) -> LostRowsError:
        return LostRowsError(f"{len(rows)} rows of step {self.step} were lost when a storage unit died.", rows)

    def length(self, row: int, name: str) -> int:
        return self.sizes[name][row] // self.types[name].token_bytes

    def begin_writing(self, types: dict[str, FieldType]) -> None:
        for name, field in types.items():
            if name not in self.types:
                self.types[name], self.sizes[name], self._writing[name] = field, {}, 0
            self._writing[name] += 1

    def end_writing(self, types: dict[str, FieldType]) -> None:
        for name in types:
            self._writing[name] -= 1

    def forget_unused_fields(self) -> None:
        for name in [name for name in self.types if not self._writing[name] and not self.sizes[name]]:
            del self.types[name], self.sizes[name], self._writing[name]
