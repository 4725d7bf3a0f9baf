import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tidemill.trainer.packing import TokenSequence, extra_rows, pack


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
        common = next(
            (at for at, tokens in enumerate(zip(*inputs, strict=False)) if len(set(tokens)) > 1), min(map(len, inputs))
        )
        assert len(batch.tokens) <= max(budget, max(map(len, inputs)) + extra_rows(common, budget))
        assert budget > 1 or len(set(map(tuple, inputs))) == 1  # as the plain path needs


def test_groups_stay_whole_where_they_fit():
    groups = [[[0] * 10 + [prompt] * 20 + [run] * 6 for run in range(3, 7)] for prompt in (1, 2)]
    batches = pack([scored(tokens) for pair in zip(*groups, strict=True) for tokens in pair], budget=80)
    assert [batch.members for batch in batches] == [[0, 2, 4, 6], [1, 3, 5, 7]]


def test_a_prompt_longer_than_the_budget_is_not_computed_for_every_answer():
    def rows(prompt, answer):
        group = [scored([0] * prompt + [run] * (answer + 1)) for run in range(1, 9)]
        return [len(batch.tokens) for batch in pack(group, budget=1024)]

    assert rows(1100, 32) == [1100 + 8 * 32]
    assert rows(2000, 256) == [2000 + 4 * 256] * 2
