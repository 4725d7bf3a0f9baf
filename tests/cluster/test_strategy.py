import math
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidemill import TidemillError
from tidemill.cluster import Block, BlockState, Strategy
from tidemill.cluster.strategy import Decision, failed_rounds

PENDING, RUNNING, UNKNOWN, DRAINING, COMPLETED, CANCELLED, FAILED = BlockState


def strategy(**options):
    return Strategy(**{"slots_per_block": 48, "max_blocks": 20, "max_idle_s": 0} | options)


def running(count, **more):
    return [Block(str(number), RUNNING, 0, **more) for number in range(count)]


@pytest.mark.parametrize(
    ("outstanding", "options", "wanted"),
    [
        (0, {}, 0),
        (14, {}, 1),
        (48, {}, 1),
        (49, {}, 2),
        (10**9, {}, 20),
        (0, {"min_blocks": 2}, 2),
        (96, {"parallelism": 0.5}, 1),
        (30, {"slots_per_block": 3, "parallelism": 0.1}, 1),
        (1, {"init_blocks": 3}, 3),
    ],
)
def test_the_number_that_it_wants(outstanding, options, wanted):
    assert strategy(**options).decide(outstanding, [], 0) == Decision(wanted, ())


@pytest.mark.parametrize("state", BlockState)
def test_which_states_count(state):
    blocks = [Block("a", state, 0)]
    assert strategy().decide(14, blocks, 1) == Decision(int(state not in (PENDING, RUNNING, UNKNOWN)), ())
    assert strategy(max_blocks=1).decide(49, blocks, 1) == Decision(int(state in (COMPLETED, CANCELLED, FAILED)), ())


def test_init_blocks_is_only_where_it_starts():
    scaler = strategy(init_blocks=3, min_blocks=1)
    assert scaler.decide(0, [], 0).add == 3
    assert len(scaler.decide(0, running(3), 1).remove) == 2


def test_the_newest_queued_jobs_go_first_then_the_longest_idle_then_the_least_busy():
    blocks = [
        Block("busiest", RUNNING, 9, running_tasks=9),
        Block("old job", PENDING, 1),
        Block("just idle", RUNNING, 0, idle_since=9),
        Block("busy", RUNNING, 0, running_tasks=2),
        Block("new job", PENDING, 5),
        Block("long idle", RUNNING, 0, idle_since=3),
    ]
    assert strategy().decide(1, blocks, 10).remove == ("new job", "old job", "long idle", "just idle", "busy")


def test_blocks_that_were_idle_before_the_first_decision_have_that_time_counted():
    blocks = [Block("a", RUNNING, 0, idle_since=95), Block("b", RUNNING, 0, idle_since=10)]
    assert strategy(max_idle_s=60).decide(0, blocks, 100).remove == ("b",)


@given(
    steps=st.lists(st.tuples(st.integers(0, 300), st.integers(1, 40)), max_size=40),
    max_idle_s=st.sampled_from([0, 30, 60]),
    min_blocks=st.integers(0, 2),
)
def test_it_holds_the_most_that_was_wanted_within_max_idle_s(steps, max_idle_s, min_blocks):
    scaler, blocks, now, seen = strategy(max_blocks=5, min_blocks=min_blocks, max_idle_s=max_idle_s), [], 0, []
    for outstanding, seconds in steps:
        decision = scaler.decide(outstanding, blocks, now)
        assert not (decision.add and decision.remove)
        blocks = [block for block in blocks if block.id not in decision.remove]
        blocks += [Block(f"{now}/{each}", PENDING, now) for each in range(decision.add)]
        wanted = min(max(math.ceil(outstanding / 48), min_blocks), 5)
        # A load is taken to have lasted until the next one was seen.
        assert len(blocks) == max([wanted, *(earlier for earlier, until in seen if now - until < max_idle_s)])
        now += seconds
        seen.append((wanted, now))


@pytest.mark.parametrize("ending", ["fails", "vanishes"])
def test_jobs_that_end_badly_are_replaced_after_ever_longer_waits_until_one_works(ending):
    scaler, blocks, submitted = strategy(), [], []
    for now in range(1500):
        blocks = [
            replace(block, state=FAILED) for block in blocks if ending == "fails" or now == block.submitted_at + 1
        ]
        if ending == "vanishes":
            blocks = [replace(block, state=PENDING) for block in blocks]
        if add := scaler.decide(100, blocks, now).add:
            assert add == 3
            blocks += [Block(f"{now}/{each}", PENDING, now) for each in range(add)]
            submitted.append(now)
    noticed = 1 if ending == "fails" else 2
    waits = [later - earlier - noticed for earlier, later in pairwise(submitted)]
    assert waits == [0, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300, 300]

    assert scaler.decide(100, [Block("good", RUNNING, 1500, running_tasks=1)], 1501).add == 2
    assert failed_rounds(scaler) == 0


def test_jobs_that_were_in_flight_together_fail_as_one_round_even_if_reported_one_by_one():
    scaler, blocks = strategy(), [Block(str(number), PENDING, 0) for number in range(5)]
    for now in range(5):
        blocks[now] = replace(blocks[now], state=FAILED)
        scaler.decide(240, blocks, now + 1)
    assert failed_rounds(scaler) == 1


@pytest.mark.parametrize(
    "options", [{"slots_per_block": 0}, {"min_blocks": 21}, {"init_blocks": -1}, {"parallelism": math.nan}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(TidemillError):
        strategy(**options)
