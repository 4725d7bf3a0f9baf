import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidemill.store.index import Index
from tidemill.store.wire import FieldType, StaleRowsError, StoreError

A, B = {"a": FieldType("values")}, {"b": FieldType("values")}
EVENTS = st.tuples(st.sampled_from(["put", "commit", "add", "lease", "clear"]), st.integers(0, 5), st.integers(1, 3))


@given(st.lists(EVENTS, max_size=50))
def test_each_task_name_gets_each_ready_row_once_and_in_order(events):
    index, ready, had = Index(units=2, capacity_bytes=1000), {}, {"a": set(), "ab": set()}
    for event, pick, count in events:
        row = list(ready)[pick % len(ready)] if ready else None
        if event == "put":
            ready |= {new: set() for new in index.reserve(0, A, [1] * count).rows}
        elif event == "lease":
            name = ["a", "ab"][pick % 2]  # which are also the fields that it wants
            due = [each for each in ready if ready[each] >= set(name) and each not in had[name]][:count]
            meta = index.lease(0, list(name), count, name)
            assert (meta and meta.rows) == (due if len(due) == count else None)
            had[name].update(meta.rows if meta else [])
        elif row is None:
            continue
        elif event == "commit":
            index.commit([row], ["a"])
            ready[row].add("a")
        elif event == "add" and "b" not in ready[row]:
            index.commit(index.reserve_more([row], B, [2]).rows, ["b"])
            ready[row].add("b")
        elif event == "clear":
            assert index.clear(None, [row, row]).rows == [row]
            del ready[row]
    assert index.clear(0, []).rows == list(ready)
    assert len(index.reserve(1, A, [1000])) == 1  # every byte has been given back


def test_a_put_that_does_not_fit_is_refused_and_takes_nothing():
    index = Index(units=1, capacity_bytes=10)
    index.reserve(0, A, [6])
    with pytest.raises(StoreError, match="holds 6 of at most 10 bytes"):
        index.reserve(0, A, [2, 3])
    assert len(index.reserve(0, A, [4])) == 1


def test_rows_are_acknowledged_once_and_only_by_their_task_name():
    index = Index(units=1, capacity_bytes=10)
    rows = index.reserve(0, A, [1]).rows
    index.commit(rows, ["a"])
    index.lease(0, ["a"], 1, "train")
    with pytest.raises(StaleRowsError):
        index.acknowledge(rows, "score")
    index.acknowledge(rows, "train")
    with pytest.raises(StaleRowsError):
        index.acknowledge(rows, "train")
