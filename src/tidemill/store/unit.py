"""A storage unit: the bytes of each field of its rows. It never looks inside them."""

from tidemill.store import wire
from tidemill.store.endpoint import Endpoint
from tidemill.store.wire import Bytes, FieldType, Reply, StaleRowsError, StoreError


class Unit(Endpoint):
    def __init__(self, token: str, capacity_bytes: int) -> None:
        super().__init__(token, capacity_bytes)
        self._rows: dict[int, dict[str, tuple[FieldType, memoryview]]] = {}

    async def handle(self, call: wire.AnyCall, payload: list[bytes]) -> tuple[Reply, list[Bytes]]:
        match call:
            case wire.Write():
                columns = wire.split_cells(payload, len(call.fields), len(call.rows))
                for (name, field), cells in zip(call.fields.items(), columns, strict=True):
                    for row, cell in zip(call.rows, cells, strict=True):
                        self._rows.setdefault(row, {})[name] = (field, cell)
            case wire.Read():
                return self._read(call)
            case wire.Drop():
                for row in call.rows:
                    self._rows.pop(row, None)
            case _:
                raise StoreError(f"A storage unit takes no {type(call).__name__} call.")
        return Reply(), []

    def _read(self, call: wire.Read) -> tuple[Reply, list[Bytes]]:
        if gone := [row for row in call.rows if row not in self._rows]:
            raise StaleRowsError(f"Row {gone[0]} has been cleared.")
        types, frames = {}, []
        for name in call.fields:
            if any(name not in self._rows[row] for row in call.rows):
                raise StoreError(f'Some of these rows have no field "{name}".')
            fields, cells = zip(*(self._rows[row][name] for row in call.rows), strict=True)
            if len(set(fields)) > 1:
                raise StoreError(f'Field "{name}" has different types in these rows.')
            types[name] = fields[0]
            frames += wire.join_cells(cells)
        return Reply(fields=types), frames
