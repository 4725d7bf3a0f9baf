import sys
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.store.processes import resident_bytes
from tidemill.store import StaleRowsError, StoreError
from tidemill.store.protocol.wire import FieldType
from tidemill.store.unit.allocation_table import AllocationTable
from tidemill.store.unit.arena import Arena, FreeList

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux takes a file's pages back")


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 500)), max_size=80))
def test_allocations_never_overlap_and_all_come_back_as_one(events):
    free_list, taken = FreeList(), []
    for takes, number in events:
        if takes:
            taken.append((free_list.allocate(number), number))
        elif taken:
            free_list.free(*taken.pop(number % len(taken)))
        assert all(a + max(1, size) <= b for (a, size), (b, _) in pairwise([*sorted(taken), (free_list.end, 0)]))
    for each in taken:
        free_list.free(*each)
    assert free_list.end == 0


def store_block(table, number, rows, cells):
    """`cells` has each field's bytes, by row."""
    types = dict.fromkeys(cells, FieldType("values"))
    table.open(number, rows, types, [list(map(len, column)) for column in cells.values()])
    values = b"".join(cell for column in cells.values() for cell in column)
    table.writable(number, 0, len(values))[:] = values
    table.publish(number)


ROWS = st.lists(st.integers(0, 7), min_size=1, max_size=6, unique=True)


@given(st.lists(st.tuples(st.booleans(), ROWS, st.sampled_from(["a", "b", "ab"]), st.integers(0, 3000)), max_size=30))
def test_a_cell_keeps_its_bytes_whatever_happens_to_others_and_a_verified_copy_is_never_torn(events):
    table, model, found = AllocationTable(Arena(kept_bytes=4096)), {}, []
    for number, (writes, rows, fields, size) in enumerate(events):
        if writes:
            cells = {
                name: [bytes([number + 1, row, ord(name)]) * (size * row % 2000) for row in rows] for name in fields
            }
            store_block(table, number, rows, cells)
            model |= {(row, name): cell for name in fields for row, cell in zip(rows, cells[name], strict=True)}
        else:
            table.drop(rows, "ab")
            model = {key: cell for key, cell in model.items() if key[0] not in rows}
        assert all(table.fetch(*where) == cell for where, blocks, cell in found if table.holds(blocks))
        for (row, name), cell in model.items():
            _, *where, blocks = table.locate([row], name)
            assert table.fetch(*where) == cell
            found = [*found[-40:], (where, blocks, cell)]
        assert sum(block.size for block in table._blocks.values()) <= 2 * sum(map(len, model.values()))
    table.drop(range(8), "ab")
    assert table._arena._free_list.end == 0


def test_a_block_is_invisible_until_it_is_published():
    table = AllocationTable(Arena(0))
    store_block(table, 0, [1], {"a": [b"x"]})
    table.open(1, [1, 2], {"b": FieldType("values")}, [[1, 1]])
    with pytest.raises(StoreError, match='no field "b"'):
        table.locate([1], "b")
    with pytest.raises(StaleRowsError):
        table.locate([2], "b")
    with pytest.raises(StoreError, match="past the end"):
        table.writable(1, 1, 2)


@linux_only
def test_pages_are_kept_up_to_the_share_and_no_further():
    arena = Arena(kept_bytes=2**20)
    starts = [arena.allocate(1000) for _ in range(8000)]
    arena.memory[: starts[-1] + 1000] = 1
    for start in starts[::2] + starts[1::2]:
        arena.free(start, 1000)
    assert resident_bytes(Path(f"/proc/self/fd/{arena.file.descriptor}")) == 2**20


def test_the_addresses_of_an_aborted_put_are_never_used_again():
    table = AllocationTable(Arena(2**20))
    start = table.open(0, [0], {"a": FieldType("values")}, [[10_000]])
    table.discard(0)
    assert table.open(1, [1], {"a": FieldType("values")}, [[10]]) >= start + 10_000
