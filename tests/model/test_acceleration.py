"""Models with the fused kernels in place, and what is said when those can't serve."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch

from tests import tiny
from tests.waiting import unavailable
from tidemill.model import acceleration
from tidemill.model.adapter import add_adapter
from tidemill.model.config import LoraConfig
from tidemill.model.cpu import build, kernels, processor, self_check, tiled_attention
from tidemill.model.cpu.decode_step import Unsuited
from tidemill.model.cpu.llama import fuse
from tidemill.model.language_model import LanguageModel
from tidemill.model.loading.layers import rms_norms, swiglu_layers
from tidemill.trainer.config import TrainerConfig
from tidemill.trainer.samples import Sample
from tidemill.trainer.trainer import Trainer
from tidemill.trainer.updates import plan_updates

WIDE = {"hidden_size": 256, "initializer_range": 0.05}


@pytest.fixture(scope="module")
def compiled():
    if reason := build.build(torch.float32).failure:
        unavailable(f"the kernels are not in use, because {reason}")


def module_of(kind="llama", rank=0, **options):
    """No weight is as it starts, so that leaving out a norm, a bias or an adapter would show."""
    module = tiny.module(kind, **WIDE | options)
    adapter = add_adapter(module, LoraConfig(rank=rank))
    for name, weight in module.named_parameters():
        if weight.ndim == 1 or "lora_B" in name:
            weight.data += torch.randn_like(weight) * (0.2 if weight.ndim == 1 else 0.02)
    return module, adapter


def samples_and_learns_as_transformers_does(kind="llama", burst_tokens=1, dtype=torch.float32, **options):
    (module, adapter), (reference, _) = module_of(kind, **options), module_of(kind, **options)
    model, is_exact = LanguageModel(module, dtype, adapter), dtype == torch.float32
    prompts = [[1, *range(3, 3 + length)] for length in (2, 2, 40, 9, 20)]
    requests = [tiny.request(prompt, seed=seed, max_new_tokens=4 + seed) for seed, prompt in enumerate(prompts)]
    samples = []
    for each in tiny.generate(tiny.engine(model, burst_tokens=burst_tokens), requests):
        tokens, positions = torch.tensor(each.tokens), np.arange(each.prompt_length, len(each.tokens))
        logprobs = reference(tokens[None]).logits[0, positions - 1].log_softmax(-1).gather(1, tokens[positions, None])
        torch.testing.assert_close(torch.tensor(each.logprobs), logprobs[:, 0], atol=1e-4 if is_exact else 0.05, rtol=0)
        (-logprobs.mean() / len(requests)).backward()
        samples.append(Sample(tokens.numpy(), positions, 1.0, np.float32(logprobs[:, 0].detach()), 1.0, each))
    trainer = Trainer(model, config := TrainerConfig(micro_batch_tokens=50))
    assert trainer.backward(samples, *plan_updates(samples, config, 1))["micro_batches"] > 1
    for name, weight in trainer.optimizer.weights.items():
        expected = reference.get_parameter(name).grad
        assert (weight.grad - expected).norm() <= (1e-4 if is_exact else 0.05) * expected.norm() + 1e-6, name
    return model.acceleration


@pytest.mark.parametrize("kind", sorted(tiny.FAST.keys() - {"gpt2"}))
def test_each_kind_of_model_samples_and_learns_as_in_transformers(compiled, kind):
    found = samples_and_learns_as_transformers_does(kind)
    assert found.has_kernels and bool(found.decode_step) == (kind in ("llama", "mistral", "qwen2", "qwen3"))


@pytest.mark.parametrize(
    "options",
    [
        {"burst_tokens": 3, "tie_word_embeddings": True},
        {"attention_bias": True, "mlp_bias": True},
        {"kind": "qwen2", "rank": 3},
        {"kind": "qwen2", "use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
        {"kind": "qwen3", "dtype": torch.bfloat16, "tie_word_embeddings": True},
        {"kind": "qwen3", "dtype": torch.bfloat16, "rank": 3},
    ],
    ids=str,
)
def test_the_fused_decode_step_serves_each_variant(compiled, options):
    assert samples_and_learns_as_transformers_does(**options).decode_step


def test_the_fused_decode_step_follows_weights_that_move(compiled):
    model, other = LanguageModel(module_of()[0]), module_of(initializer_range=0.1)[0]
    for own, new in zip(model.module.parameters(), other.parameters(), strict=True):
        own.data = new.data.clone()
    (request,) = tiny.generate(tiny.engine(model), [tiny.request([1, 5])])
    assert request.logprobs == pytest.approx(tiny.plain_logprobs(other, request.tokens)[1:].tolist(), abs=1e-4)


def test_a_model_that_the_fused_decode_step_does_not_suit_says_why_and_keeps_its_own_attention(compiled):
    def notice(module):
        found = LanguageModel(module).acceleration
        assert not found.decode_step and "forward" not in vars(module.model.layers[0].self_attn)
        return "".join(found.notices).removeprefix("The fused decode step is not in use, because ")

    assert notice(tiny.module("granite", **WIDE)).startswith("it serves only these model types: llama, ")
    assert notice(tiny.module(**WIDE, hidden_act="gelu")) == "a layer's MLP is not SwiGLU."
    (module := tiny.module(**WIDE)).model.layers[1].gain = torch.nn.Parameter(torch.ones(1))
    assert notice(module) == "it doesn't know the parameter 1.gain."
    (module := tiny.module(**WIDE)).model.layers[1].register_forward_hook(lambda *each: each[2].roll(1, -1))
    assert notice(module) == "it gives other results than the model's own pass."
    (module := tiny.module(**WIDE)).model.layers[0].mlp.up_proj.weight.data[0] = 1e38
    with pytest.raises(Unsuited):  # where the results are NaN
        module.set_attn_implementation("tidemill")
        fuse(module, torch.float32, {each.layer: each for each in rms_norms(module)}, set(swiglu_layers(module)))
    module = peft.get_peft_model(tiny.module(**WIDE), peft.AdaLoraConfig(total_step=9, target_modules=["q_proj"]))
    assert notice(module.get_base_model()).startswith("it takes no adapter but plain LoRA")


def test_an_mlp_that_does_something_else_is_left_alone(compiled):
    class Clamped(type(tiny.module().model.layers[0].mlp)):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=100)) * self.up_proj(x))

    layers = (module := tiny.module(**WIDE)).model.layers
    layers[1].mlp.__class__ = Clamped
    assert not LanguageModel(module).acceleration.decode_step
    assert "forward" in vars(layers[0].mlp) and "forward" not in vars(layers[1].mlp)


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
    assert not any("kernels" in each for each in model.acceleration.notices)
    assert model.has_kernels


@pytest.mark.parametrize(("kind", "has_flash"), [("llama", True), ("llama", False), ("gemma2", True), ("lfm2", True)])
def test_what_a_gpu_gets_gives_the_same_logits_and_says_what_it_lacks(monkeypatch, kind, has_flash):
    monkeypatch.setattr(acceleration, "why_no_cuda_kernel", lambda *_: None)
    monkeypatch.setattr(acceleration, "has_varlen_flash", lambda *_: has_flash)
    (module, _), tokens = module_of(kind), torch.arange(9)[None]
    expected = module(tokens).logits
    notices = acceleration._on_cuda(module, torch.float32, [(2, 64)], True).notices
    torch.testing.assert_close(module(tokens).logits, expected)
    assert any("forward" in vars(each) for each in module.modules()) == (kind != "gemma2")
    assert any("FlashAttention" in each for each in notices) == (kind == "gemma2" or not has_flash)
    assert any("causal_conv1d is not installed" in each for each in notices) == (kind == "lfm2")


def fallback_reason(**options):
    model = LanguageModel(tiny.module(**WIDE | options))
    assert not model.has_kernels
    return "".join(model.acceleration.notices).removeprefix("The CPU kernels are not in use, because ")[:-1] or None


def test_a_model_that_would_gain_nothing_from_the_kernels_says_nothing():
    assert fallback_reason(hidden_size=64) is None


@pytest.mark.parametrize("is_native", [False, True])
def test_bfloat16_says_when_the_processor_has_no_instructions_for_it(compiled, monkeypatch, is_native):
    build.build(torch.bfloat16)
    monkeypatch.setattr(processor, "has_avx512_bf16", lambda: is_native)
    notices = LanguageModel(tiny.module(**WIDE), torch.bfloat16).acceleration.notices
    assert ["neither AMX nor AVX-512 BF16" in each for each in notices] == [True] * (not is_native)


@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        ("thin_product", "thin product"),
        ("product", "product"),
        ("convolve_backward", "convolution"),
        ("scan", "scan"),
        ("rms_norm_backward", "norm"),
        ("swiglu_backward", "SwiGLU"),
        ("exponentiate", "softmax"),
        ("tiled_attention_backward", "attention"),
        ("path_attention", "decoding"),
    ],
)
def test_kernels_that_give_a_wrong_result_are_not_used(compiled, monkeypatch, kernel, name):
    def spoilt(own, dtype, *arguments, call=kernels.call):
        call(own, dtype, *arguments)
        if own == kernel:
            arguments[2 if own.startswith("tiled") else 0][-1] *= -1

    for module in (kernels, tiled_attention):
        monkeypatch.setattr(module, "call", spoilt)
    assert fallback_reason() == f"their {name} gives a wrong result here"


@pytest.fixture
def unbuilt(compiled, monkeypatch):
    monkeypatch.setattr(self_check, "build", build.build.__wrapped__)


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
    monkeypatch.setattr(build, "_COMPILE_S", 1)
    assert fallback_reason().startswith(reason)


def test_instructions_that_gcc_does_not_know_are_left_out(monkeypatch, tmp_path):
    (tmp_path / "gcc").write_text('#!/bin/sh\ncase "$*" in *amx*) exit 1; esac\n')
    (tmp_path / "gcc").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    for name, value in {"vector_instructions": "AVX512", "has_avx512_bf16": True, "has_amx": True}.items():
        monkeypatch.setattr(processor, name, lambda value=value: value)
    assert build._flags(torch.bfloat16)[-2:] == ["-DBFLOAT16", "-mavx512bf16"]


def test_a_machine_that_the_kernels_do_not_suit_says_why(unbuilt, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    assert fallback_reason() == "torch finds neither AVX2 nor AVX-512 on this processor"
    monkeypatch.setattr(build, "sys", SimpleNamespace(platform="darwin"))
    assert fallback_reason() == "they need Linux"


def has_kernels_with(**environment):
    script = f"import {__name__} as tests; print(tests.samples_and_learns_as_transformers_does().has_kernels)"
    return subprocess.check_output([sys.executable, "-c", script], env=os.environ | environment, text=True).strip()


@pytest.mark.slow
def test_avx2_kernels_give_the_same_results(compiled):
    assert has_kernels_with(ATEN_CPU_CAPABILITY="avx2") == "True"


@pytest.mark.slow
def test_without_a_compiler_torch_does_the_work(tmp_path):
    assert has_kernels_with(PATH=str(tmp_path)) == "False"
