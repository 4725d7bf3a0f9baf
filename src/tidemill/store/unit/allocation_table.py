"""The allocation table: where each cell is in a unit's memory. The bytes of a cell are opaque to it.

A block holds one put's cells on this unit, contiguously. It is invisible until it is published, and immutable after
that. So a reader needs no lock: it copies, and then verifies that the blocks still exist. A block is freed with its
last cell, and is compacted into a new block once it is more than half empty.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, count, repeat

from tidemill.core.errors import quote
from tidemill.store.errors import StaleRowsError, StoreError
from tidemill.store.protocol.wire import CHUNK_BYTES, Bytes, FieldType
from tidemill.store.unit.arena import Arena

Cell = tuple[int, int, int]
"""A cell's address, its size and the serial number of its block."""


@dataclass(slots=True)
class _Block:
    start: int
    size: int
    types: dict[str, FieldType]
    rows: dict[str, Sequence[int]]
    """The rows of each field, in the order of their cells."""
    live_cells: int = 0
    live_bytes: int = 0


class AllocationTable:
    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._open: dict[int, tuple[_Block, list[list[int]]]] = {}
        self._blocks: dict[int, _Block] = {}
        self._cells: dict[str, dict[int, Cell]] = {}
        self._serials = count()

    def open(self, number: int, rows: Sequence[int], types: dict[str, FieldType], sizes: list[list[int]]) -> int:
        """Allocate a block, and return its address."""
        if number in self._open or len(set(rows)) < len(rows):
            raise StoreError("A block is opened once, and has each of its rows once.")
        size = sum(map(sum, sizes))
        block = _Block(self._arena.allocate(size), size, types, dict.fromkeys(types, rows))
        self._open[number] = block, sizes
        return block.start

    def writable(self, number: int, offset: int, size: int) -> memoryview:
        """A view of part of a block that is open."""
        block = self._opened(number)[0]
        if offset + size > block.size:
            raise StoreError("These bytes go past the end of their block.")
        return self._arena.memory.data[block.start + offset : block.start + offset + size]

    def publish(self, number: int) -> None:
        """Make a block visible. Its cells replace any that the same rows have in the same fields."""
        block, sizes = self._opened(number)
        del self._open[number]
        self._remove(block.rows.items())
        self._add(block, sizes)

    def discard(self, number: int) -> None:
        if number in self._open:
            block = self._open.pop(number)[0]
            self._arena.retire(block.start, block.size)

    def drop(self, rows: Sequence[int], fields: Iterable[str]) -> None:
        self._remove((name, rows) for name in fields)

    def locate(self, rows: Sequence[int], name: str) -> tuple[FieldType, Sequence[int], Sequence[int], set[int]]:
        """Returns one field's type, and the addresses, sizes and blocks of its cells in these rows."""
        try:
            starts, sizes, serials = zip(*map(self._cells.get(name, {}).__getitem__, rows), strict=True)
        except KeyError as missing:
            if any(missing.args[0] in cells for cells in self._cells.values()):
                raise StoreError(f"Row {missing} has no field {quote(name)}.") from None
            raise StaleRowsError(f"Row {missing} has been cleared.") from None
        blocks = set(serials)
        if len(types := {self._blocks[serial].types[name] for serial in blocks}) > 1:
            raise StoreError(f"These rows can't be read together: {quote(name)} has different types in them.")
        return types.pop(), starts, sizes, blocks

    def holds(self, serials: Iterable[int]) -> bool:
        return all(serial in self._blocks for serial in serials)

    def fetch(self, starts: Sequence[int], sizes: Sequence[int]) -> Bytes:
        """Returns a view for a single range, and a concatenated copy for several."""
        memory = self._arena.memory.data
        if sum(sizes) > CHUNK_BYTES or max(starts, default=0) > len(memory):
            raise StoreError("Those bytes are too many, or not in this unit.")
        pieces = [memory[start : start + size] for start, size in zip(starts, sizes, strict=True)]
        return pieces[0] if len(pieces) == 1 else b"".join(pieces)

    def _opened(self, number: int) -> tuple[_Block, list[list[int]]]:
        if number not in self._open:
            raise StaleRowsError("This put has been aborted.")
        return self._open[number]

    def _add(self, block: _Block, sizes: Sequence[Sequence[int]]) -> None:
        serial, start = next(self._serials), block.start
        self._blocks[serial] = block
        for (name, rows), field_sizes in zip(block.rows.items(), sizes, strict=True):
            *starts, start = accumulate(field_sizes, initial=start)
            self._cells.setdefault(name, {}).update(zip(rows, zip(starts, field_sizes, repeat(serial)), strict=True))
            block.live_cells += len(rows)
        block.live_bytes = block.size

    def _remove(self, rows_by_field: Iterable[tuple[str, Sequence[int]]]) -> None:
        removed: list[Cell] = []
        for name, rows in rows_by_field:
            if (cells := self._cells.get(name)) is not None:
                removed += filter(None, map(cells.pop, rows, repeat(None)))
                if not cells:
                    del self._cells[name]
        if not removed:
            return
        partly_live = set()
        for serial, cells_gone in Counter([cell[2] for cell in removed]).items():
            block = self._blocks[serial]
            block.live_cells -= cells_gone
            if block.live_cells:
                partly_live.add(serial)
            else:
                self._free(serial)
        for _, size, serial in removed if partly_live else ():
            if serial in partly_live:
                self._blocks[serial].live_bytes -= size
        for serial in partly_live:
            if 2 * self._blocks[serial].live_bytes < self._blocks[serial].size:
                self._compact(serial)

    def _compact(self, serial: int) -> None:
        old = self._blocks[serial]
        new = _Block(self._arena.allocate(old.live_bytes), old.live_bytes, old.types, {})
        memory, target, sizes = self._arena.memory.data, new.start, []
        for name, rows in old.rows.items():
            cells = self._cells.get(name, {})
            if live := {row: cells[row] for row in rows if row in cells and cells[row][2] == serial}:
                new.rows[name] = list(live)
                sizes.append([size for _, size, _ in live.values()])
                for start, size, _ in live.values():
                    memory[target : target + size] = memory[start : start + size]
                    target += size
        self._add(new, sizes)
        self._free(serial)

    def _free(self, serial: int) -> None:
        block = self._blocks.pop(serial)
        self._arena.free(block.start, block.size)
