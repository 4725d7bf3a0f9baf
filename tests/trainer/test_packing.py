import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tidemill.trainer.packing import TokenSequence, pack


def scored(tokens):
    return TokenSequence(np.array(tokens), np.array([len(tokens) - 1]), 1.0)


@given(st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=2, max_size=8), max_size=20), st.integers(1, 40))
def test_every_sequence_is_packed_once_on_one_row_for_each_prefix(sequences, budget):
    batches = list(pack([scored(tokens) for tokens in sequences], budget))
    assert sorted(index for batch in batches for index in batch.members) == list(range(len(sequences)))
    for batch in batches:
        inputs = [sequences[index][:-1] for index in batch.members]
        assert [batch.tokens[span.path].tolist() for span in batch.spans] == inputs
        assert len(batch.tokens) == len({tuple(each[: end + 1]) for each in inputs for end in range(len(each))})
        assert len(batch.tokens) <= max(budget, *map(len, inputs))


def test_groups_stay_whole_where_they_fit():
    groups = [[[0] * 10 + [prompt] * 20 + [run] * 6 for run in range(3, 7)] for prompt in (1, 2)]
    batches = pack([scored(tokens) for pair in zip(*groups, strict=True) for tokens in pair], budget=80)
    assert [batch.members for batch in batches] == [[0, 2, 4, 6], [1, 3, 5, 7]]
