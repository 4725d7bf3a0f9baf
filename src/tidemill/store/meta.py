"""`BatchMeta`: a reference to rows of the store, small enough to pass around instead of their data."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import chain
from typing import TypeVar

import msgspec

from tidemill.store.errors import StoreError

_Key = TypeVar("_Key", bound=Hashable)


class BatchMeta(msgspec.Struct, frozen=True, kw_only=True):
    """Rows in order, kept as columns. A row's id is never used again, so a stale one can't reach another row."""

    rows: list[int] = []
    fields: list[str] = []
    """The fields that `get_data` reads."""
    task_name: str | None = None
    """The task name that the rows are leased to, if they came from `get_meta`."""
    _steps: list[int] = []
    _units: list[int] = []
    _leases: list[int] = []
    _store: str = ""

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"<BatchMeta of {len(self)} rows, fields={self.fields}, task_name={self.task_name!r}>"

    def select(self, indexes: Iterable[int] | None = None, *, fields: Iterable[str] | None = None) -> "BatchMeta":
        """A subset of the rows, by their index in this batch, or the same rows with other fields."""
        changes: dict[str, object] = {} if fields is None else {"fields": field_names(fields)}
        if indexes is not None:
            positions = list(indexes)
            changes |= {name: pick(getattr(self, name), positions) for name in _COLUMNS}
        return msgspec.structs.replace(self, **changes)

    @staticmethod
    def concat(parts: "Iterable[BatchMeta]") -> "BatchMeta":
        """The rows of all the parts, with the fields of the first part that is not empty."""
        if not (parts := [part for part in parts if len(part)]):
            return BatchMeta()
        if len({part._store for part in parts}) > 1:
            raise StoreError("These rows are of different stores, so they can't be one batch.")
        columns = {name: list(chain.from_iterable(getattr(part, name) for part in parts)) for name in _COLUMNS}
        names = {part.task_name for part in parts}
        return msgspec.structs.replace(parts[0], task_name=names.pop() if len(names) == 1 else None, **columns)


_COLUMNS = ("rows", "_steps", "_units", "_leases")


def field_names(fields: Iterable[str]) -> list[str]:
    names = [] if isinstance(fields, str) else list(fields)
    if not names or not all(isinstance(name, str) for name in names):
        raise StoreError(f'Fields are given as a list of names, such as ["tokens"], and not as {fields!r:.80}.')
    return list(dict.fromkeys(names))


def pick(column: Sequence[int], positions: Iterable[int]) -> list[int]:
    return list(column) if positions == range(len(column)) else [column[position] for position in positions]


def positions_by_key(keys: Sequence[_Key]) -> dict[_Key, Sequence[int]]:
    """For each distinct key, its positions in `keys`."""
    if keys and keys.count(keys[0]) == len(keys):
        return {keys[0]: range(len(keys))}
    positions: dict[_Key, list[int]] = {}
    for position, key in enumerate(keys):
        positions.setdefault(key, []).append(position)
    return dict(positions)
