from hypothesis import given
from hypothesis import strategies as st

from tests.trainer.test_trainer import sample
from tidemill.trainer.config import TrainerConfig
from tidemill.trainer.updates import mini_batches, plan_updates, split_among_ranks


@given(st.lists(st.integers(0, 6)), st.integers(1, 4), st.integers(1, 3), st.integers(0, 9))
def test_each_epoch_has_every_sample_once_in_whole_groups(groups, count, epochs, seed):
    batches, parts = mini_batches(groups, count, epochs, seed), min(count, len(set(groups)))
    assert len(batches) == parts * epochs
    for epoch in range(epochs):
        its = batches[epoch * parts : (epoch + 1) * parts]
        assert sorted(index for batch in its for index in batch) == list(range(len(groups)))
        sizes = [len({groups[index] for index in batch}) for batch in its]
        assert sum(sizes) == len(set(groups)) and max(sizes, default=0) - min(sizes, default=0) <= 1


def test_a_rollout_with_no_advantage_counts_towards_the_mean_and_is_computed_only_for_a_kl_penalty():
    samples = [sample([1], [2, 3], 1.0, "a"), sample([1], [4, 5, 6], 1.0, "a"), sample([1], [2], 0.0, "b")]
    assert plan_updates(samples, TrainerConfig(), 1) == [{"a": 1 / 10}]
    assert plan_updates(samples, TrainerConfig(kl_coefficient=0.1), 1) == [{"a": 1 / 10, "b": 1 / 2}]
    assert plan_updates(samples[2:], TrainerConfig(), 1) == []


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(0, 30)), max_size=20), st.integers(1, 5))
def test_every_rollout_goes_to_one_rank_and_none_has_much_more_than_its_share_of_the_tokens(sizes, ranks):
    tokens = [own for own, _ in sizes]
    shared = [min(own, common, tokens[index - 1]) * (index > 0) for index, (own, common) in enumerate(sizes)]

    def load(part):
        return sum(tokens[part]) - sum(shared[part][1:])

    slices, everything = split_among_ranks(tokens, shared, ranks), list(range(len(sizes)))
    assert len(slices) == ranks and [index for part in slices for index in everything[part]] == everything
    assert max(map(load, slices)) <= load(slice(None)) / ranks + max(tokens, default=0)


def test_ranks_are_balanced_by_tokens_and_not_by_rollouts():
    assert split_among_ranks([100] + [10] * 10, [0] * 11, 2) == [slice(0, 1), slice(1, 11)]
