"""Peaks of memory: in loading and saving beside the weights, and in training against the tokens."""

import json
from functools import partial

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file

from tests import sweep, tiny
from tests.engine.test_embedded import assert_exact
from tests.model.test_pretrained import peft_adapter
from tests.run.memory.trace import LiveBytes
from tidemill.model.config import LoraConfig, ModelConfig
from tidemill.model.language_model import LanguageModel, load_model, load_module
from tidemill.model.loading import saving
from tidemill.model.loading.placing import Shard
from tidemill.model.loading.saving import save_merged, save_module
from tidemill.trainer.config import CHUNK_LOGITS
from tidemill.trainer.logprobs import token_logprobs
from tidemill.trainer.packing import TokenSequence, pack

DEEP = {"num_hidden_layers": 24, "hidden_size": 128, "intermediate_size": 512, "moe_intermediate_size": 128}


def peak_of(function):
    """In bytes of tensors, and the function's result."""
    with LiveBytes() as live:
        result = function()
    return live.peak, result


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """A mixture of experts in bfloat16, whose checkpoint has a tensor for each expert. With its parameters' number."""
    module = tiny.module("qwen3_moe", **DEEP).bfloat16()
    module.save_pretrained(folder := tmp_path_factory.mktemp("deep"), max_shard_size="3MB")
    return folder, module.num_parameters()


@pytest.mark.parametrize(
    ("rank", "shard", "bytes_each"),
    [
        (0, Shard(1, 4), 1),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [(2, None, 2), (0, None, 6), (2, Shard(3, 4), 0.5)]),
    ],
)
def test_loading_holds_little_more_than_it_comes_to(deep, rank, shard, bytes_each):
    folder, parameters = deep
    config = ModelConfig(
        name=str(folder), device="cpu", dtype="bfloat16", lora=LoraConfig(rank=rank, targets=["q_proj"] * bool(rank))
    )
    peak, model = peak_of(partial(load_model, folder, config, shard))
    assert model.plain_reason is None and bytes_each * parameters < peak < (bytes_each + 0.4) * parameters


@pytest.mark.slow
def test_an_adapter_is_merged_and_saved_without_the_whole_model_in_float32(deep, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "FILE_BYTES", 2**19)
    (folder, parameters), adapter = deep, tmp_path / "adapter"
    peft_adapter(sweep.plain(folder), adapter, target_modules=["q_proj", "o_proj"])
    config = ModelConfig(name=str(adapter), device="cpu", dtype="bfloat16")
    assert peak_of(partial(load_model, folder, config, Shard(0, 4)))[0] < 1.5 * parameters
    assert peak_of(partial(save_merged, load_module(folder), folder, adapter, tmp_path / "merged"))[0] < parameters
    expected = peft.PeftModel.from_pretrained(sweep.plain(folder), adapter).merge_and_unload()
    torch.testing.assert_close(sweep.plain(tmp_path / "merged").state_dict(), expected.state_dict())


def test_a_model_is_saved_in_files_of_bounded_size_under_its_checkpoint_s_names(deep, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "FILE_BYTES", 2**21)
    tiny.module().save_pretrained(tmp_path)  # an earlier model, of which nothing may stay
    save_module(load_module(deep[0]), tmp_path, torch.float32)
    saved, original = (
        {k: v for file in each.glob("*.safetensors") for k, v in load_file(file).items()}
        for each in (tmp_path, deep[0])
    )
    torch.testing.assert_close(saved, original, check_dtype=False, rtol=0, atol=0)
    assert max(file.stat().st_size for file in tmp_path.iterdir()) < 1.01 * 2**21
    assert json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"].keys() == saved.keys()


def training_peak(model, length):
    """Of a prompt with a long and several short answers."""
    tokens = [np.array([3] * (length // 2) + [4 + branch] * size) for branch, size in enumerate([length // 2, 9, 9, 9])]
    sequences = [TokenSequence(each, np.arange(length // 2, len(each)), 1.0) for each in tokens]

    def train():
        for batch in pack(sequences, 1 if model.plain_reason else 10**6):
            token_logprobs(model, batch)[0].sum().backward()

    return peak_of(train)[0]


@pytest.mark.parametrize(
    "kind",
    [
        "llama",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("gpt_oss", "qwen3_5_text", "gemma2", "minimax")),
    ],
)
def test_memory_is_linear_in_the_tokens(kind):
    module = tiny.module(kind, max_position_embeddings=8192)
    module.set_attn_implementation("sdpa" if kind in tiny.PLAIN else "eager")
    model = LanguageModel(module)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tidemill.model.attention.kernels.HELD_SCORES", {"cpu": 2**18})
        assert training_peak(model, 4096) < 4.4 * training_peak(model, 1024)


@pytest.mark.parametrize("kind", ["llama", "minimax", "bloom"])
def test_no_sequence_s_logits_are_held_whole(kind, monkeypatch):
    monkeypatch.setitem(CHUNK_LOGITS, "cpu", 16 * 20_000)
    assert training_peak(LanguageModel(tiny.module(kind, vocab_size=20_000)), 512) < 4 * 512 * 20_000


def test_a_default_cache_grows_to_hold_one_long_request(monkeypatch):
    monkeypatch.setattr("tidemill.engine.decoders.default_capacity", lambda *_: 16)
    serving, requests = tiny.engine(), [tiny.request([5] * 4), tiny.request([6] * 30)]
    serving.add(requests[0])
    serving.step()
    tiny.generate(serving, requests[1:])
    for each in requests:
        assert_exact(each, tiny.module())


def test_the_plain_path_decodes_without_copying_its_cache():
    serving, request = tiny.engine(LanguageModel(tiny.module("bloom"))), tiny.request([5] * 20)
    serving.add(request)
    places = set()
    for _ in range(6):
        serving.step()
        (cache,) = serving._decoder._caches[request].values()
        places.add(cache.layers[1].keys.data_ptr())
    assert len(places) == 2  # the prompt's, and one with room for the rest
