from hypothesis import given
from hypothesis import strategies as st

from tidemill.run.batches.assignment import assign
from tidemill.run.batches.batch import TrainingRollout
from tidemill.store import BatchMeta
from tidemill.trainer.config import TrainerConfig
from tidemill.trainer.updates import plan_updates


def scored(specs):
    return [
        TrainingRollout(f"train/{group}", number, BatchMeta(), advantage, 50, 50 + length, length)
        for number, (group, advantage, length) in enumerate(sorted(specs))
    ]


ROLLOUTS = st.lists(st.tuples(st.integers(0, 4), st.sampled_from([0.0, 1.0]), st.integers(1, 99))).map(scored)


@given(ROLLOUTS, st.integers(1, 4), st.integers(1, 3), st.integers(1, 2))
def test_the_ranks_parts_add_up_to_each_update_and_a_rank_gets_no_rows_of_another_s(rollouts, ranks, count, epochs):
    updates = plan_updates(rollouts, TrainerConfig(mini_batches=count, epochs=epochs), 1)
    assignments = assign(rollouts, updates, ranks)
    for update, *parts in zip(updates, *(each.updates for each in assignments), strict=True):
        assert sorted(item for part in parts for item in part.items()) == sorted(update.items())
    for each in assignments:
        assert {own.rollout for own in each.rollouts if own.advantage} == set().union(*each.updates)
    read = sorted(own.rollout for each in assignments for own in each.rollouts)
    assert (read if count == 1 or epochs == 1 else sorted(set(read))) == list(range(len(rollouts)))


def test_groups_stay_whole_where_that_is_as_quick():
    rollouts = scored([(group, 1.0, 10) for group in (0, 1) for _ in range(4)])
    assignments = assign(rollouts, plan_updates(rollouts, TrainerConfig(), 1), 2)
    assert [{own.group for own in each.rollouts} for each in assignments] == [{"train/0"}, {"train/1"}]
