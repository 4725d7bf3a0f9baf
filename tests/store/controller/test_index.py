"""The index against a plain model, over random histories."""

from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tidemill.store import LostRowsError, StaleRowsError, StoreError
from tidemill.store.controller.index import ROW_BYTES, Index
from tidemill.store.protocol import wire

VALUES = wire.FieldType("values")
PICK = st.integers(0, 1000)
PEERS = st.sampled_from([b"p", b"q"])
# By task name: its fields, the size of its groups and its ranks.
TASKS = {"plain": (("a",), 1, 1), "later": (("a", "b"), 1, 1), "pairs": (("a",), 2, 1), "ranks": (("a",), 1, 2)}


def put_of(fields, count, rows=None, **more):
    return wire.Put(0, 0, dict.fromkeys(fields, VALUES), count, rows, **more)


def lease_of(task, groups=1, rank=0, min_version=None):
    fields, size, ranks = TASKS[task]
    return wire.Lease(
        0, 0, task, wire.RowQuery(fields, groups * size, min_version, None, size, ranks, rank % ranks, "a")
    )


class History(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.index = Index(units=3, share_bytes=20)
        self.rows = {}  # each with the sizes of its fields
        self.about = {}  # its unit, its version and its pair
        self.gone = set()
        self.writes = []
        self.leases = []  # all that were ever given: task, peer, number, rows
        self.holder = {}
        self.finished = Counter()
        self.told = set()

    @rule(count=st.integers(1, 3), size=st.integers(0, 9), version=st.integers(0, 2), at_once=st.booleans())
    def put_pairs(self, count, size, version, at_once):
        put = put_of("a", 2 * count, versions=version)
        self.writes.append(self.index.begin(put, [[size + row for row in range(2 * count)]]))
        if at_once:
            self.end_put(-1, True)

    @precondition(lambda self: self.rows)
    @rule(picks=st.lists(PICK, min_size=1, max_size=4), field=st.sampled_from("ab"), size=st.integers(0, 9))
    def add_a_field(self, picks, field, size):
        rows = self.choose(self.rows, picks)
        self.writes.append(self.index.begin(put_of(field, len(rows), rows), [[size] * len(rows)]))

    @precondition(lambda self: self.writes)
    @rule(pick=PICK, commits=st.booleans())
    def end_put(self, pick, commits):
        write = self.writes.pop(pick % len(self.writes))
        if not commits or (write.put.rows is None and self.index.dead.intersection(write.parts)):
            return self.index.abort(write)
        self.index.commit(write)
        for unit, part in write.parts.items():
            for row, size in zip(part.rows, part.sizes[0], strict=True):
                if write.put.rows is None:
                    assert row not in self.about
                    self.rows[row] = {}
                    self.about[row] = (unit, write.put.versions, row - (row - write.rows[0]) % 2)
                if row in self.rows:
                    self.rows[row][next(iter(write.put.types))] = size
        return None

    @rule(task=st.sampled_from(list(TASKS)), peer=PEERS, groups=st.integers(1, 3), rank=PICK, oldest=st.integers(0, 2))
    def read(self, task, peer, groups, rank, oldest):
        self.ask(task, peer, groups, rank, oldest)

    def ask(self, task, peer, groups, rank, oldest):
        if task == "ranks":
            groups, oldest = 2, 0
        due = [row for row in self.due(task) if self.about[row][1] >= oldest]
        try:
            reply = self.index.lease(lease_of(task, groups, rank, oldest or None), (peer, 0))
        except LostRowsError as error:
            for row in error.rows:
                assert row in self.gone and (task, row) not in self.told and not self.finished[task, row]
                self.told.add((task, row))
            return False
        if TASKS[task][1:] == (1, 1):
            assert len(reply.rows) == groups if len(due) >= groups else reply is None
        if reply is None:
            return False
        assert len(set(reply.rows)) == len(reply.rows) and set(reply.rows) <= set(due)
        assert reply.units == [self.about[row][0] for row in reply.rows]
        if task == "pairs":  # but for what is left of one that has been out before
            out_before = {row for name, _, _, rows in self.leases if name == task for row in rows}
            assert set(Counter(self.about[row][2] for row in set(reply.rows) - out_before).values()) <= {2}
        self.leases.append((task, peer, reply.number, reply.rows))
        self.holder |= {(task, row): reply.number for row in reply.rows}
        return True

    @precondition(lambda self: self.leases)
    @rule(pick=PICK, picks=st.lists(PICK, max_size=2), finished=st.booleans())
    def settle(self, pick, picks, finished):
        task, _, number, rows = self.leases[-1 - pick % min(4, len(self.leases))]
        rows = self.choose(rows, picks) if picks else rows
        call = wire.Settle(0, task, rows, [number] * len(rows), finished)
        held = [row for row in rows if self.holder.get((task, row)) == number]
        if finished and held != rows:
            with pytest.raises(StaleRowsError):
                self.index.settle(call)
            return
        self.index.settle(call)
        for row in [row for row in held if not self.finished[task, row]]:
            if finished:
                self.finished[task, row] += 1
            else:
                del self.holder[task, row]

    @rule(peer=PEERS)
    def expire(self, peer):
        self.index.revoke(peer)
        for task, _, number, rows in [lease for lease in self.leases if lease[1] == peer]:
            for row in rows:
                if self.holder.get((task, row)) == number and not self.finished[task, row]:
                    del self.holder[task, row]

    @precondition(lambda self: self.about)
    @rule(picks=st.lists(PICK, max_size=5), whole=st.sampled_from([False] * 5 + [True]))
    def clear(self, picks, whole):
        rows = list(self.about) if whole else self.choose(self.about, picks)
        drops = self.index.clear(0, None if whole else rows)
        dropped = {row: unit for unit, drop in drops.items() for row in drop.rows}
        assert dropped == {row: self.about[row][0] for row in rows if row in self.rows}
        for row in rows:
            self.rows.pop(row, None)
            self.gone.discard(row)
        self.holder = {key: number for key, number in self.holder.items() if key[1] not in rows}

    @precondition(lambda self: len(self.leases) > 3 and not self.index.dead)
    @rule(unit=st.integers(0, 2))
    def lose_a_unit(self, unit):
        self.index.lose_unit(unit)
        self.gone |= {row for row in self.rows if self.about[row][0] == unit}
        self.rows = {row: fields for row, fields in self.rows.items() if row not in self.gone}

    @invariant()
    def every_byte_and_row_is_accounted_for(self):
        writing = sum(part.charge for write in self.writes for part in write.parts.values())
        assert self.index.held_bytes == writing + sum(ROW_BYTES + sum(each.values()) for each in self.rows.values())
        assert sum(self.index.unit_rows) == len(self.rows)
        assert self.index.leased_rows() == sum(not self.finished[key] for key in self.holder)
        assert bool(self.index.steps) == bool(self.rows or self.gone or self.writes)

    def teardown(self):
        """Whatever has happened, each task name can still finish each row that it hasn't."""
        self.expire(b"p")
        self.expire(b"q")
        for task in TASKS:
            self.drain(task)
            left = self.due(task)
            if task == "pairs":  # only rows whose partner was cleared or lost before they were out
                assert all({self.about[row][2], self.about[row][2] + 1} - self.rows.keys() for row in left)
                assert not any(set(rows) & set(left) for name, _, _, rows in self.leases if name == task)
            if left and task == "ranks":  # too few for a round, so one consumer takes over
                assert len(left) < 4
                reply = self.index.lease(wire.Lease(0, 0, task, wire.RowQuery(("a",), len(left))), (b"p", 0))
                assert sorted(reply.rows) == sorted(left)
            assert not left or task in ("pairs", "ranks")
        assert set(self.finished.values()) <= {1}

    def drain(self, task):
        failures = 0
        for rank in range(1000):
            if self.ask(task, b"p", 1, rank, 0):
                self.settle(0, [], True)
                failures = 0
            elif (failures := failures + 1) > 3:
                return

    def due(self, task):
        fit = [row for row, fields in self.rows.items() if fields.keys() >= set(TASKS[task][0])]
        return [row for row in fit if (task, row) not in self.holder]

    @staticmethod
    def choose(rows, picks):
        return list(dict.fromkeys(list(rows)[pick % len(rows)] for pick in picks))


TestEachTaskNameFinishesEachRowExactlyOnce = History.TestCase
TestEachTaskNameFinishesEachRowExactlyOnce.settings = settings(max_examples=200, stateful_step_count=60)


def committed(index, count, **more):
    index.commit(write := index.begin(put_of("a", count, **more), [[1] * count]))
    return write.rows


def test_rows_that_come_back_go_out_first():
    index = Index(1, 100)
    rows = committed(index, 6)
    assert index.lease(lease_of("plain", 2), (b"p", 0)).rows == rows[:2]
    assert index.lease(lease_of("plain", 2), (b"q", 0)).rows == rows[2:4]
    index.revoke(b"p")
    assert index.lease(lease_of("plain", 3), (b"q", 1)).rows == [*rows[:2], rows[4]]


@pytest.mark.parametrize("asks_between", [False, True])
def test_what_is_left_of_a_group_that_came_back_goes_out(asks_between):
    index = Index(1, 100)
    rows = committed(index, 2)
    index.lease(lease_of("pairs"), (b"p", 0))
    index.revoke(b"p")
    assert not (asks_between and index.lease(lease_of("pairs", 2), (b"p", 1)))
    index.clear(0, rows[:1])
    assert index.lease(lease_of("pairs"), (b"p", 2)).rows == rows[1:]


def test_ranks_may_name_their_fields_in_any_order():
    index = Index(1, 100)
    index.commit(index.begin(put_of("ab", 2), [[1, 1], [1, 1]]))
    queries = [
        wire.RowQuery(tuple(fields), 1, ranks=2, rank=rank, token_field="a") for rank, fields in enumerate(["ab", "ba"])
    ]
    assert [index.lease(wire.Lease(0, 0, "train", query), (b"p", 0)).rows for query in queries] == [[0], [1]]


def test_a_put_that_is_aborted_does_not_fix_a_fields_type():
    index, floats = Index(1, 100), wire.Put(0, 0, {"b": wire.FieldType("dense", "float32")}, 1)
    committed(index, 1)
    write = index.begin(put_of("b", 1), [[1]])
    with pytest.raises(StoreError, match='"b" holds plain values'):
        index.check(floats)
    index.abort(write)
    index.commit(index.begin(floats, [[4]]))
    assert index.unit_rows == [2]


def test_controllers_never_give_out_the_same_row_or_block():
    indexes = [Index(1, 100, number, 3) for number in range(3)]
    writes = [index.begin(put_of("a", 2), [[1, 1]]) for index in indexes for _ in range(5)]
    assert len({write.block for write in writes}) == 15
    assert len({row for write in writes for row in write.rows}) == 30
