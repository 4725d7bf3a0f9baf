import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import tiny
from tests.trainer.test_trainer import assert_gradient_is_plain, batch, trainer
from tidemill.model.attention.flex import FlexTree
from tidemill.model.language_model import LanguageModel
from tidemill.trainer.logprobs import sequence_logprobs
from tidemill.trainer.packing import TokenSequence, pack

# Repeats of one token, so that sequences share long prefixes and cross the blocks' borders.
REPEATS = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([2, 60, 128, 270])), min_size=1, max_size=3)


def blocks(counts, indexes):
    chosen = torch.arange(indexes.shape[-1]) < counts[0, 0, :, None]
    return torch.zeros_like(chosen).scatter(1, indexes[0, 0].long(), chosen)


@settings(max_examples=40)
@given(st.lists(REPEATS, min_size=1, max_size=4), st.sampled_from([None, 3, 300]))
def test_the_blocks_and_the_mask_let_a_row_see_just_its_own_prefix(sequences, window):
    tokens = [np.concatenate([np.full(length, token) for token, length in repeats]) for repeats in sequences]
    (packed,) = pack([TokenSequence(each, np.array([len(each) - 1]), 1.0) for each in tokens], 10_000)
    rows = torch.arange(len(packed.tokens))
    expected = torch.zeros(len(rows), len(rows), dtype=torch.bool)
    for span in packed.spans:
        path = torch.from_numpy(span.path)
        expected[path[:, None], path] = torch.ones(len(path), len(path)).tril().triu(1 - (window or len(path))).bool()

    mask = FlexTree(packed.spans, torch.device("cpu")).block_mask(window)
    pairs = rows[:, None] // mask.BLOCK_SIZE[0], rows // mask.BLOCK_SIZE[1]
    partly = blocks(mask.kv_num_blocks, mask.kv_indices)[pairs]
    wholly = blocks(mask.full_kv_num_blocks, mask.full_kv_indices)[pairs]
    assert not (partly & wholly).any()
    assert torch.equal(wholly | partly & mask.mask_mod(0, 0, rows[:, None], rows), expected)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_logprobs_through_flex_attention_are_the_plain_ones(kind):
    model, samples = LanguageModel(tiny.module(kind)), batch(kind)
    model.uses_flex = True
    for each, found in zip(samples, sequence_logprobs(model, samples, 1000), strict=True):
        expected = tiny.plain_logprobs(tiny.module(kind), each.tokens, each.temperature)[each.positions - 1]
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="FlexAttention has a backward pass only on a GPU")
def test_the_gradient_through_flex_attention_is_the_plain_one():
    assert_gradient_is_plain(trainer("qwen3", "cuda", flex_attention=True), batch("qwen3"), "qwen3")
