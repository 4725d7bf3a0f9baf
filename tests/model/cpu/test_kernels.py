import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from tests.waiting import unavailable
from tidemill.model.cpu import kernels
from tidemill.model.language_model import LanguageModel
from tidemill.trainer.config import TrainerConfig
from tidemill.trainer.samples import Sample
from tidemill.trainer.trainer import Trainer
from tidemill.trainer.updates import plan_updates

WIDE = {"hidden_size": 256, "initializer_range": 0.05}


@pytest.fixture(scope="module")
def compiled():
    if reason := kernels.unavailable_reason():
        unavailable(f"the kernels are not in use, because {reason}")


@given(st.integers(1, 70), st.integers(1, 40), st.integers(1, 70), st.booleans())
def test_the_product_is_exact_for_any_shape(compiled, rows, depth, width, is_strided):
    generator = torch.Generator().manual_seed(0)
    input, weight = (torch.randint(-9, 9, (count, depth), generator=generator).float() for count in (rows, width))
    if is_strided:
        input, weight = input.T.contiguous().T, weight.T.contiguous().T
    assert torch.equal(kernels.thin_product(input[None], weight), input[None] @ weight.T)


@given(
    lengths=st.lists(st.integers(1, 100), min_size=1, max_size=4),
    kv_heads=st.integers(1, 3),
    group=st.integers(1, 3),
    dim=st.sampled_from([3, 16, 64, 80, 128, 256]),
    window=st.none() | st.integers(1, 70),
    scale=st.sampled_from([0.1, 20.0]),
    cap=st.sampled_from([None, 2.0]),
)
def test_attention_is_a_softmax_over_each_path(compiled, lengths, kv_heads, group, dim, window, scale, cap):
    torch.manual_seed(0)
    query = torch.randint(-2, 3, (kv_heads * group, len(lengths), dim)).float().transpose(0, 1)
    keys, values = torch.randint(-2, 3, (2, 50, kv_heads, dim)).float()
    table, columns = torch.randint(50, (len(lengths), 100)), torch.tensor(lengths)[:, None] - 1
    found = kernels.path_attention(query, keys, values, table, columns, window, scale, cap)
    for row, length in enumerate(lengths):
        seen = table[row, :length][-(window or length) :]
        scores = torch.einsum("hd,khd->hk", query[row], keys[seen].repeat_interleave(group, 1)) * scale
        weights = (torch.tanh(scores / cap) * cap if cap else scores).softmax(-1)
        expected = torch.einsum("hk,khd->hd", weights, values[seen].repeat_interleave(group, 1))
        torch.testing.assert_close(found[row], expected, atol=1e-5, rtol=0)


@given(st.integers(0, 200), st.sampled_from([2, 15, 64, 300]), st.sampled_from([1e-3, 1.0]))
def test_the_norm_and_its_gradients_are_torch_s(compiled, rows, width, size):
    torch.manual_seed(0)
    input, weight, gradient = torch.randn(1, rows, width) * size, torch.randn(width), torch.randn(1, rows, width)
    leaves = [each.double().requires_grad_() for each in (input, weight)]
    output = torch.nn.functional.rms_norm(leaves[0], [width], leaves[1], 1e-6)
    expected = output, *torch.autograd.grad(output, leaves, gradient.double())
    found = kernels.rms_norm(input, weight, 1e-6), *kernels.rms_norm_backward(gradient, input, weight, 1e-6)
    for ours, theirs, scale in zip(found, expected, (1, 1 / size, 1), strict=True):
        torch.testing.assert_close(ours.double(), theirs, atol=1e-4 * scale, rtol=1e-5)


def samples_and_learns_as_transformers_does(kind="llama", burst_tokens=1, **options):
    model, reference = LanguageModel(tiny.module(kind, **WIDE | options)), tiny.module(kind, **WIDE | options)
    prompts = [[1, *range(3, 3 + length)] for length in (2, 2, 40)]
    requests = [tiny.request(prompt, seed=seed) for seed, prompt in enumerate(prompts)]
    samples = []
    for each in tiny.generate(tiny.engine(model, burst_tokens=burst_tokens), requests):
        tokens, positions = torch.tensor(each.tokens), np.arange(each.prompt_length, len(each.tokens))
        logprobs = reference(tokens[None]).logits[0, positions - 1].log_softmax(-1).gather(1, tokens[positions, None])
        torch.testing.assert_close(torch.tensor(each.logprobs), logprobs[:, 0], atol=1e-4, rtol=0)
        (-logprobs.mean() / len(requests)).backward()
        samples.append(Sample(tokens.numpy(), positions, 1.0, np.float32(each.logprobs), 1.0, each))
    Trainer(model, TrainerConfig()).backward(samples, *plan_updates(samples, TrainerConfig(), 1))
    for ours, theirs in zip(model.module.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=2e-5, rtol=1e-4)
    return model.has_kernels


@pytest.mark.parametrize("kind", sorted(tiny.FAST.keys() - {"gpt2"}))
def test_each_kind_of_model_samples_and_learns_as_in_transformers(compiled, kind):
    assert samples_and_learns_as_transformers_does(kind)


def test_a_model_with_a_tied_embedding_samples_in_bursts_and_learns_as_in_transformers(compiled):
    assert samples_and_learns_as_transformers_does(burst_tokens=3, tie_word_embeddings=True)


def test_a_norm_that_does_something_else_is_left_alone(compiled):
    class ShiftedRMSNorm(type(tiny.module().model.norm)):
        def forward(self, hidden_states):
            return super().forward(hidden_states) * (1 + self.weight) / 2  # the same, while its weights are 1

    module = tiny.module(**WIDE)
    module.model.norm = ShiftedRMSNorm(256)
    LanguageModel(module)
    assert "forward" in vars(module.model.layers[0].input_layernorm)
    assert "forward" not in vars(module.model.norm)


def test_there_is_no_fallback_reason_with_the_kernels(compiled, device):
    model = LanguageModel(tiny.module(**WIDE).to(device))
    assert model.kernel_fallback_reason is None
    assert model.has_kernels


def fallback_reason(dtype=torch.float32, **options):
    model = LanguageModel(tiny.module(**WIDE | options), dtype)
    assert not model.has_kernels
    return model.kernel_fallback_reason


def test_a_model_that_the_kernels_do_not_suit_says_why():
    assert fallback_reason(torch.bfloat16) == "they compute only in float32, and the model is in bfloat16"
    assert fallback_reason(hidden_size=64) is None  # it would gain nothing from them


@pytest.fixture
def unbuilt(compiled, monkeypatch):
    monkeypatch.setattr(kernels, "_build", kernels._build.__wrapped__)


@pytest.mark.parametrize(
    ("gcc", "reason"),
    [
        (None, "there is no gcc on the PATH to compile them"),
        ("printf 'In a.c:\\na.c: error: no omp.h' >&2; exit 1", "gcc can't compile them (a.c: error: no omp.h)"),
        ("exit 3", "gcc can't compile them (exit status 3)"),
        ("exec /bin/sleep 60", "gcc has not compiled them within 1 s"),
        ("exit 0", "they can't be built or loaded ("),
    ],
)
def test_a_failed_build_says_why(unbuilt, monkeypatch, tmp_path, gcc, reason):
    if gcc:
        (tmp_path / "gcc").write_text(f"#!/bin/sh\n{gcc}\n")
        (tmp_path / "gcc").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(kernels, "_COMPILE_S", 1)
    assert fallback_reason().startswith(reason)


def test_a_machine_that_the_kernels_do_not_suit_says_why(unbuilt, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    assert fallback_reason() == "torch finds neither AVX2 nor AVX-512 on this processor"
    monkeypatch.setattr(kernels, "sys", SimpleNamespace(platform="darwin"))
    assert fallback_reason() == "they need Linux"


def has_kernels_with(**environment):
    script = f"import {__name__} as tests; print(tests.samples_and_learns_as_transformers_does())"
    return subprocess.check_output([sys.executable, "-c", script], env=os.environ | environment, text=True).strip()


@pytest.mark.slow
def test_avx2_kernels_give_the_same_results(compiled):
    assert has_kernels_with(ATEN_CPU_CAPABILITY="avx2") == "True"


@pytest.mark.slow
def test_without_a_compiler_torch_does_the_work(tmp_path):
    assert has_kernels_with(PATH=str(tmp_path)) == "False"
