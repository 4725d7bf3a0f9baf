"""Tiled attention against one softmax over a dense mask, in float64."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tidemill.model.attention import kernels, tiled, tiling
from tidemill.model.attention.layout import Layout
from tidemill.model.attention.spans import Span
from tidemill.model.attention.tiling import Block
from tidemill.trainer.packing import TokenSequence, pack

SCALE = 0.3
# Repeats of one token, so that sequences share long prefixes.
REPEATS = st.lists(st.tuples(st.integers(0, 2), st.sampled_from([2, 3, 7, 20])), min_size=1, max_size=3)
CASES = {
    "sequences": st.lists(REPEATS, min_size=1, max_size=5),
    "window": st.sampled_from([None, 1, 4, 18]),
    "cap": st.sampled_from([None, None, 2.0]),
    "has_sinks": st.booleans(),
    "value_dim": st.sampled_from([16, 8]),
    "is_cached": st.booleans(),
}
examples = settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(tiling, "_MASKED_ROWS", 8)
    monkeypatch.setattr(tiling, "_UNMASKED_KEYS", 4)
    monkeypatch.setattr(tiling, "GATHERED_KEYS", 40)
    monkeypatch.setattr(kernels, "HELD_SCORES", {"cpu": 300, "cuda": 300})


def spans_of(sequences, is_cached=False):
    """If `is_cached`, as in the engine: the slots are in no order, and the first ones are not rows."""
    tokens = [np.concatenate([np.full(length, token) for token, length in repeats]) for repeats in sequences]
    (packed,) = pack([TokenSequence(each, np.array([len(each) - 1]), 1.0) for each in tokens], 10**6)
    if not is_cached:
        return packed.spans
    slots = np.random.default_rng(0).permutation(len(packed.tokens))
    return [Span(slots[span.path], (span.new + 1) // 2) for span in packed.spans]


def dense_attention(spans, query, keys, values, window, cap, sinks):
    paths = [span.path[: end + 1][-(window or 0) :] for span in spans for end in range(span.start, len(span.path))]
    masked = torch.ones(len(query), len(keys), dtype=torch.bool)
    for row, path in zip(masked, paths, strict=True):
        row[path.copy()] = False
    keys, values = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (keys, values))
    scores = torch.einsum("rhd,khd->hrk", query, keys) * SCALE
    scores = (torch.tanh(scores / cap) * cap if cap else scores).masked_fill(masked, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], -1)
    return torch.einsum("hrk,khd->rhd", scores.softmax(-1)[..., : len(keys)], values)


def assert_dense(spans, device, dtype, window=None, cap=None, has_sinks=False, value_dim=16, uses_kernel=False):
    torch.manual_seed(0)
    rows, slots = sum(span.new for span in spans), max(span.path.max() for span in spans) + 1
    shapes = (rows, 4, 16), (slots, 2, 16), (slots, 2, value_dim), (4,), (rows, 4, value_dim)
    *inputs, gradient = (torch.randn(shape).to(dtype) for shape in shapes)
    ours, exact = (
        [each.to(*to).requires_grad_() for each in map(torch.clone, inputs)] for to in ([device], [torch.float64])
    )
    layout = Layout(spans, torch.device(device), uses_kernel)
    found = tiled.tiled_attention(layout, *ours[:3], window, SCALE, cap, ours[3] if has_sinks else None)
    expected = dense_attention(spans, *exact[:3], window, cap, exact[3] if has_sinks else None)
    found.backward(gradient.to(device))
    expected.backward(gradient.double())
    pairs = [(found, expected), *((a.grad, b.grad) for a, b in zip(ours, exact, strict=True))][: 4 + has_sinks]
    for own, wanted in pairs:
        assert (own.cpu() - wanted).norm() <= (1e-5 if dtype == torch.float32 else 0.03) * max(wanted.norm(), rows**0.5)


@examples
@given(**CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_output_and_gradients_are_those_of_dense_attention(
    small_limits, device, dtype, sequences, is_cached, **options
):
    assert_dense(spans_of(sequences, is_cached), device, dtype, **options)


class SequenceBySequence(kernels.VarlenFlash):
    """What FlashAttention does with a variable-length block, on the CPU."""

    def parts(self, block):
        rows, keys = (each.tolist() for each in block.boundaries[:2])
        assert (max(np.diff(rows)), max(np.diff(keys))) == block.boundaries[2:]
        for at in range(len(rows) - 1):
            count, length = rows[at + 1] - rows[at], keys[at + 1] - keys[at]
            distances = torch.arange(length - count, length)[:, None] - torch.arange(length)
            mask = tiling.additive_mask((distances < 0) | (distances >= (self.window or length)), torch.float32)
            yield slice(*rows[at : at + 2]), slice(*keys[at : at + 2]), Block(slice(None), mask)

    def forward(self, query, keys, values, block):
        parts = [kernels.Kernel.forward(self, query[r], keys[k], values[k], own) for r, k, own in self.parts(block)]
        return torch.cat([output for output, _ in parts]), torch.cat([lse for _, lse in parts], 1)

    def backward(self, gradient, query, keys, values, output, lse, block):
        parts = [
            kernels.Kernel.backward(self, gradient[r], query[r], keys[k], values[k], output[r], lse[:, r], own)
            for r, k, own in self.parts(block)
        ]
        return [torch.cat(each) for each in zip(*parts, strict=True)]


@examples
@given(**CASES)
def test_variable_length_blocks_give_dense_attention(small_limits, monkeypatch, sequences, is_cached, **options):
    monkeypatch.setattr(tiled, "choose_kernel", lambda _, scale, cap, window: SequenceBySequence(scale, cap, window))
    assert_dense(spans_of(sequences, is_cached), "cpu", torch.float32, **options)


def test_a_variable_length_kernel_is_refused_if_it_ignores_the_window():
    class Unwindowed(SequenceBySequence):
        def parts(self, block):
            return SequenceBySequence(self.scale).parts(block)

    place = torch.device("cpu"), torch.bfloat16, 16
    assert kernels.is_right(SequenceBySequence(SCALE, window=5), *place)
    assert not kernels.is_right(Unwindowed(SCALE, window=5), *place)


@pytest.mark.parametrize("window", [None, 1300])
def test_a_long_prefix_with_long_and_short_branches(device, window):
    spans = spans_of([[(0, 1400), (branch + 1, length)] for branch, length in enumerate([300, 5, 9])])
    assert_dense(spans, device, torch.bfloat16 if device == "cuda" else torch.float32, window)


@pytest.mark.parametrize("window", [None, 512, 4096])
def test_masks_grow_no_faster_than_the_tokens(window):
    def elements(length):
        spans = spans_of([[(0, length), (branch + 1, size)] for branch, size in enumerate([length, *[50] * 12])])
        tiles = Layout(spans, torch.device("cpu")).tiles(window, torch.float32)
        return sum(block.mask.numel() for tile in tiles for block in tile.blocks if block.mask is not None)

    assert 0 < elements(32_768) < 4.5 * elements(8192) < 2**26
