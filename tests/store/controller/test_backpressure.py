import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidemill.store import StoreError
from tidemill.store.controller.backpressure import AdmissionQueue


@given(st.lists(st.tuples(st.sampled_from(["new", "add", "free", "leave"]), st.integers(0, 160)), max_size=60))
def test_the_capacity_holds_and_every_put_is_admitted_in_the_end(events):
    queue, holding, waiting = AdmissionQueue(160), {}, {}

    def admit(tickets):
        holding.update({ticket: waiting.pop(ticket) for ticket in tickets})

    for ticket, (event, size) in enumerate(events):
        if event in ("new", "add"):
            (holding if queue.acquire_or_enqueue(ticket, size, event == "add") else waiting)[ticket] = size
        elif event == "free" and holding:
            admit(queue.release(holding.pop(list(holding)[size % len(holding)])))
        elif event == "leave" and waiting:
            del waiting[leaver := list(waiting)[size % len(waiting)]]
            admit(queue.withdraw(leaver))
        assert queue.held == sum(holding.values()) <= 160
    while holding:
        admit(queue.release(holding.popitem()[1]))
    assert not waiting


def test_a_put_larger_than_the_store_is_refused_and_one_as_large_fits():
    with pytest.raises(StoreError, match="at most 160"):
        AdmissionQueue(160).acquire_or_enqueue("a", 161, False)
    assert AdmissionQueue(160).acquire_or_enqueue("a", 160, False)


def test_new_rows_leave_capacity_for_added_fields_which_go_first():
    queue = AdmissionQueue(160)
    assert queue.acquire_or_enqueue("rows", 150, False) and not queue.acquire_or_enqueue("more rows", 5, False)
    assert queue.acquire_or_enqueue("field", 10, True) and not queue.acquire_or_enqueue("another field", 20, True)
    assert queue.release(20) == ["another field"]


def test_small_puts_pass_a_large_one_but_cannot_starve_it():
    queue = AdmissionQueue(1600)
    assert queue.acquire_or_enqueue("first", 1000, False) and not queue.acquire_or_enqueue("large", 1200, False)
    passed = 0
    while queue.acquire_or_enqueue(passed, 100, False):
        queue.release(100)
        passed += 1
    assert passed == 6
    assert queue.release(1000) == ["large", passed]
