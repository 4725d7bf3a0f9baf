"""Each kernel against torch's operators in float64."""

from itertools import cycle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.model.attention.test_tiled import CASES, assert_dense, spans_of
from tidemill.model.cpu import elementwise, kernels
from tidemill.model.cpu.self_check import why_no_kernels

examples = settings(max_examples=40)


def whole_numbers(*shape, is_transposed=False):
    values = torch.randint(-3, 4, shape).float()
    return values.T.contiguous().T if is_transposed else values


def assert_rounded(found, expected, atol=1e-5):
    torch.testing.assert_close(found.double(), expected, atol=atol, rtol=1e-5 if found.dtype.itemsize == 4 else 2**-8)


def assert_same_with_gradients(ours, theirs, inputs, atol=1e-5):
    leaves, exact = (
        [each.to(kind, copy=True).requires_grad_() for each in inputs] for kind in (inputs[0].dtype, torch.float64)
    )
    found, expected = ours(*leaves), theirs(*exact)
    gradient = torch.randn_like(found)
    assert_rounded(found, expected)
    for own, wanted in zip(
        torch.autograd.grad(found, leaves, gradient),
        torch.autograd.grad(expected, exact, gradient.double()),
        strict=True,
    ):
        assert_rounded(own, wanted, atol)


@given(
    rows=st.integers(0, 5) | st.integers(1, 140),
    depth=st.integers(1, 40) | st.sampled_from([32, 96, 515, 1056, 1062]),
    width=st.integers(1, 70),
    is_transposed=st.booleans(),
    has_bias=st.booleans(),
)
def test_the_thin_product_is_exact_for_any_shape(dtype, rows, depth, width, is_transposed, has_bias):
    torch.manual_seed(0)
    input, weight = (whole_numbers(count, depth, is_transposed=is_transposed) for count in (rows, width))
    factors = [input[None], weight, *[whole_numbers(width)] * has_bias]
    assert torch.equal(kernels.thin_product(*(each.to(dtype) for each in factors)), F.linear(*factors).to(dtype))


@given(*[st.integers(0, 70) | st.integers(250, 600)] * 3, st.booleans(), st.booleans(), st.booleans())
def test_the_product_is_exact_for_any_shape(instructions, rows, depth, columns, first, second, adds):
    torch.manual_seed(0)
    left, right = whole_numbers(rows, depth, is_transposed=first), whole_numbers(depth, columns, is_transposed=second)
    total = whole_numbers(rows, columns)
    expected = left @ right + total * adds
    assert torch.equal(kernels.product(left, right, total if adds else None), expected)


@examples
@given(
    lengths=st.lists(st.integers(1, 100), min_size=1, max_size=14),
    kv_heads=st.integers(1, 3),
    group=st.integers(1, 8),
    dims=st.sampled_from([(3, 3), (16, 16), (64, 64), (80, 80), (192, 128), (20, 64), (256, 256)]),
    window=st.none() | st.integers(1, 70),
    scale=st.sampled_from([0.1, 20.0]),
    cap=st.sampled_from([None, 2.0]),
    has_sinks=st.booleans(),
)
def test_attention_is_a_softmax_over_each_path(dtype, **options):
    assert_softmax_over_paths(dtype, **options)


@examples
@given(
    lengths=st.lists(st.integers(60, 200), min_size=2, max_size=40),
    shared=st.lists(st.sampled_from([0, 63, 64, 70, 150, 200]), min_size=1, max_size=6),
    group=st.sampled_from([1, 3, 8]),
    dims=st.sampled_from([(64, 64), (20, 12)]),
    cap=st.sampled_from([None, 2.0]),
)
def test_rows_that_share_a_prefix_attend_as_they_would_alone(dtype, **options):
    assert_softmax_over_paths(dtype, kv_heads=2, window=None, scale=0.1, has_sinks=False, **options)


def assert_softmax_over_paths(dtype, lengths, kv_heads, group, dims, window, scale, cap, has_sinks, shared=(0,)):
    """`shared` is how many slots each row has in common with the one before it, in a cycle."""
    torch.manual_seed(0)
    query = whole_numbers(kv_heads * group, len(lengths), dims[0]).transpose(0, 1)
    keys, values = (whole_numbers(50, kv_heads, dim) for dim in dims)
    table, columns = torch.randint(50, (len(lengths), 200)), torch.tensor(lengths)[:, None] - 1
    for row, count in zip(range(1, len(lengths)), cycle(shared)):
        table[row, :count] = table[row - 1, :count]
    sinks = torch.randn(kv_heads * group) if has_sinks else torch.full((kv_heads * group,), -torch.inf)
    states = (each.to(dtype) for each in (query, keys, values))
    found = kernels.path_attention(*states, table, columns, window, scale, cap, sinks if has_sinks else None)
    for row, length in enumerate(lengths):
        seen = table[row, :length][-(window or length) :]
        scores = torch.einsum("hd,khd->hk", query[row], keys[seen].repeat_interleave(group, 1)).double() * scale
        weights = torch.cat([torch.tanh(scores / cap) * cap if cap else scores, sinks[:, None]], 1).softmax(-1)[:, :-1]
        expected = torch.einsum("hk,khd->hd", weights, values[seen].repeat_interleave(group, 1).double())
        # The result for a shared prefix is rounded too.
        assert_rounded(found[row], expected, atol=0.01 if any(shared) and dtype == torch.bfloat16 else 1e-5)


@examples
@given(**CASES | {"value_dim": st.sampled_from([5, 16, 40])})
def test_a_packed_batch_gets_the_output_and_gradients_of_dense_attention(dtype, sequences, is_cached, **options):
    assert_dense(spans_of(sequences, is_cached), "cpu", dtype, uses_kernel=True, **options)


@pytest.mark.parametrize("window", [None, 130])
def test_attention_over_many_tiles_and_blocks(dtype, window):
    spans = spans_of([[(0, 200), (branch + 1, length)] for branch, length in enumerate([120, 5, 9])])
    assert_dense(spans, "cpu", dtype, window, uses_kernel=True)


@examples
@given(st.integers(0, 200), st.sampled_from([2, 15, 64, 300]), st.sampled_from([1e-3, 1.0]), st.sampled_from([0, 1]))
def test_the_norm_and_its_gradients_are_torch_s(dtype, rows, width, size, offset):
    torch.manual_seed(0)
    assert_same_with_gradients(
        lambda input, weight: elementwise.rms_norm(input, weight, 1e-6, offset),
        lambda input, weight: F.rms_norm(input, [width], weight + offset, 1e-6),
        [(torch.randn(1, rows, width) * size).to(dtype), torch.randn(width).to(dtype)],
        atol=1e-4 / size,
    )


@pytest.mark.parametrize("count", [0, 7, 20_001])
def test_swiglu_and_its_gradients_are_torch_s(dtype, count):
    inputs = [torch.linspace(-6, 6, count).sinh().to(dtype), torch.arange(count).cos().to(dtype)]
    assert_same_with_gradients(elementwise.swiglu, lambda gate, up: F.silu(gate) * up, inputs)


@pytest.mark.parametrize("dim", [6, 64, 80])
def test_the_rotary_embedding_and_its_gradient_are_transformers(dtype, dim):
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    torch.manual_seed(0)
    angles = torch.randn(90, dim // 2).repeat(1, 2)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    assert_same_with_gradients(
        lambda states: elementwise.rotate(states, cos, sin),
        lambda states: apply_rotary_pos_emb(states, states, cos, sin)[0],
        [torch.randn(90, 3, dim).to(dtype)],
    )


@pytest.mark.parametrize("width", [1, 61, 1024, 151_936])
def test_exponentiated_logits_give_the_softmax_and_its_entropy(dtype, width):
    torch.manual_seed(0)
    logits = torch.randn(3, width) * torch.tensor([[0.1], [4], [90]]) - 200
    logits[1, 1:9] = -torch.inf
    expected = logits.double().softmax(-1)
    _, totals, entropies = kernels.exponentiate(logits, dtype)
    assert_rounded(logits / totals[:, None], expected, atol=1e-25)
    assert_rounded(entropies, torch.special.entr(expected).sum(-1))


def test_the_kernels_pass_their_own_check(dtype):
    assert why_no_kernels(dtype) is None


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_what_is_not_finite_is_passed_on(dtype, fault):
    states = torch.ones(20, 1, 64)
    states[3, 0, 5] = fault
    own, table = states.to(dtype), torch.arange(20)[None]
    assert kernels.exponentiate(states[:, 0].clone(), dtype)[1].isnan().tolist() == [row == 3 for row in range(20)]
    assert (
        not kernels.swiglu(own, own).isfinite().all() and not kernels.rms_norm(own, own[0, 0], 1e-6, 0).isfinite().all()
    )
    assert kernels.path_attention(own[:1], own, own * 0 + 1, table, table[:, -1:], None, 1, None, None).isnan().all()
