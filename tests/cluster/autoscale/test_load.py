from math import inf

import pytest

from tidemill.cluster import Block, BlockState, Strategy
from tidemill.cluster.autoscale.load import Load


def test_queued_jobs_keep_their_places_through_steps_that_are_shorter_than_the_queue():
    load, strategy = Load(10), Strategy(slots_per_block=1, max_blocks=4, max_idle_s=120)
    blocks = [Block("runs", BlockState.RUNNING, 0, running_tasks=1)]
    blocks += [Block(name, BlockState.PENDING, 0) for name in "abc"]
    for now in range(0, 6000, 10):
        left = 4 - now // 150 % 5  # one block works off four tasks, and then the trainer has its turn
        if now % 750 == 0:
            load.record_batch(left)
        decision = strategy.decide(load.outstanding(left, 4, [5, inf, inf, inf], now), blocks, now)
        assert (decision.add, decision.remove) == (0, ())


def test_the_first_blocks_are_kept_until_there_is_a_batch():
    assert [Load(10).outstanding(0, held, [], 0) for held in (0, 8)] == [0, 8]


@pytest.mark.parametrize(
    ("slots", "held", "waits_s", "reported"),
    [(5, 20, [0], 3), (1, 20, [0], 0), (5, 20, [0, 0, inf], 8), (0, 20, [0], 8), (0, 4, [0], 4), (9, 4, [inf], 7)],
)
def test_a_batch_counts_once_in_full_and_holds_blocks_between_steps_and_while_jobs_queue(
    slots, held, waits_s, reported
):
    load = Load(10, own_slots=2)
    load.record_batch(10)
    assert load.outstanding(3, 0, [], 0) == 8
    assert load.outstanding(slots, held, waits_s, 1) == reported


def test_each_tail_keeps_the_blocks_for_a_multiple_of_their_wait_in_the_queue():
    load = Load(10)
    for start in (0, 5000):
        load.record_batch(30)
        course = [(0, 30), (100, 5), (699, 2), (700, 2)]
        assert [load.outstanding(slots, 30, [1, 60, 90], start + now) for now, slots in course] == [30, 30, 30, 2]
