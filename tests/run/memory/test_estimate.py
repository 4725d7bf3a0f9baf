"""The estimate against traces of real steps, the memory of whole runs, and the weights of real modules."""

import sys

import pytest
import torch

from tests import architectures
from tests.run.memory import large, resident
from tests.run.memory.large import LORA, TARGETS
from tests.run.memory.trace import trace_and_estimate
from tidemill.model.adapter import add_adapter
from tidemill.model.config import LoraConfig
from tidemill.model.language_model import LanguageModel, load_module
from tidemill.run.memory.estimate import GB, estimate
from tidemill.run.memory.job import Machine
from tidemill.run.memory.measuring import model_shape

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

EIGHT = {"train.ranks": 8}
# Of the runtime and the allocator's waste, which a trace doesn't see.
UNTRACED = 4 * GB


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.slow
@pytest.mark.parametrize("target", [each if "32B" in each else exhaustive(each) for each in TARGETS])
def test_a_target_fits_80_gb_by_trace_and_by_estimate(target, tmp_path):
    name, tokens, settings = TARGETS[target]
    large.save(tmp_path, name)
    if name != "qwen3-32b":  # whose whole trace takes minutes, and is in benchmarks/memory.py
        traced, estimated = trace_and_estimate(tmp_path, tokens, settings)
        assert traced + UNTRACED < 80 * GB and estimated == pytest.approx(traced, rel=0.1)
    assert not estimate(
        large.job(tmp_path, tokens, settings), Machine(settings.get("train.ranks", 1), 80 * GB)
    ).shortfall


@pytest.mark.parametrize(
    ("name", "tokens", "settings"),
    [
        slow("qwen3-4b", 32_768, {"train.offload": True}),
        slow("qwen3-8b", 32_768, {"train.kl_coefficient": 0.1}),
        slow("qwen3-8b", 2048, EIGHT | {"train.kl_coefficient": 0.1}),
        exhaustive("qwen3-32b", 32_768, {"train.ranks": 16}),
        exhaustive("qwen3-32b", 32_768, LORA | {"train.ranks": 2}),
        slow("qwen3-4b", 8192, {"train.activation_checkpointing": False}),
        slow("llama-8b", 16_384, LORA | EIGHT),
        slow("gemma3-12b", 16_384, EIGHT),
        exhaustive("qwen3-30b-a3b", 16_384, LORA),
        slow("qwen3-30b-a3b", 16_384, EIGHT),
        slow("gpt-oss-20b", 16_384, LORA),
        slow("qwen3.5-9b", 2048, LORA),
        slow("lfm2-2.6b", 32_768, LORA),
        exhaustive("granite-4", 8192, LORA),
    ],
    ids=str,
)
def test_the_estimate_is_within_15_percent_of_a_trace_of_four_layers(name, tokens, settings, tmp_path):
    traced, estimated = trace_and_estimate(large.save(tmp_path, name, num_hidden_layers=4), tokens, settings)
    assert estimated == pytest.approx(traced, rel=0.15)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_estimate_is_within_15_percent_of_each_process_s_peak(tmp_path):
    """Each case takes a minute. benchmarks/memory.py runs them all."""
    measured, estimated = resident.measured_and_estimated(tmp_path, *resident.CASES["two ranks and an engine"])
    assert estimated == pytest.approx(measured, rel=0.15)


@pytest.mark.parametrize(
    "name",
    [
        "qwen3_moe",
        *map(slow, ["phi3", "gpt_oss", "deepseek_v3", "gemma3", "gemma4", "gemma3n_text", "qwen3_5", "mixtral"]),
    ],
)
def test_a_shape_counts_what_the_real_model_holds(name, tmp_path):
    shape, module = model_shape(architectures.save(tmp_path, name), []), load_module(tmp_path)

    def trained():
        return sum(each.numel() for each in module.parameters() if each.requires_grad)

    assert shape.trainable == trained() <= shape.parameters == sum(each.numel() for each in module.parameters())
    model = LanguageModel(module, adapter=add_adapter(module, LoraConfig(rank=2)))
    assert 2 * shape.adapter_per_rank == trained() and shape.is_plain == bool(model.plain_reason)
    if not shape.is_plain:
        assert shape.cached == pytest.approx(sum(torch.Size(each).numel() for each in model.slot_shapes), rel=0.01)


@pytest.mark.parametrize(
    "name", ["qwen3_next", *map(slow, ["kimi_linear", "olmo_hybrid", "lfm2", "falcon_h1", "jamba"])]
)
def test_a_shape_counts_what_recurrent_layers_cache(name, tmp_path):
    shape, model = model_shape(architectures.save(tmp_path, name), []), LanguageModel(load_module(tmp_path))
    cached, state = (sum(torch.Size(each).numel() for each in own) for own in (model.slot_shapes, model.state_shapes))
    assert (shape.is_plain, shape.cached, shape.state) == (False, cached, state)
