"""The sweep: on each architecture, sampler, trainer, replica and saved model all agree with plain transformers."""

import pytest
import torch
from torch import nn

from tests import architectures, sweep
from tidemill.core.errors import InputError
from tidemill.model.adapter import add_adapter
from tidemill.model.config import LoraConfig
from tidemill.model.cpu.self_check import why_no_kernels
from tidemill.model.loading.pretrained import load_module

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

# The layers on which an adapter is refused.
REFUSED = {
    "laguna": {"gate_proj", "up_proj", "down_proj"},
    "llama4": {"router"},
    "deepseek_v4": {"o_a_proj"},
    "nemotron_h": {"out_proj"},
    "falcon_h1": {"out_proj"},
    "mamba2": {"out_proj"},
    "jamba": {"dt_proj"},
}
# CI has each architecture in at least one of the tests, and these in two or more.
MAIN = {"llama", "qwen3", "qwen3_moe", "qwen3_5", "gemma3_text", "gemma4", "gpt_oss"}
# Of the others, it has these with an adapter and the rest with all weights trained.
ON_DEFAULT_LAYERS = {"llama/tied", "qwen3_vl", "gemma3n_text", "mixtral", "deepseek_v2", "kimi_linear", "qwen4_moe"}
ON_EVERY_LAYER = {*REFUSED, "deepseek_v3", "mistral3", "lfm2", "phi3"}
IN_FULL = architectures.SWEPT.keys() - ON_DEFAULT_LAYERS - ON_EVERY_LAYER


def cases(*quick, slow):
    marks = dict.fromkeys(slow, pytest.mark.slow) | dict.fromkeys(quick, ())
    return [pytest.param(name, marks=marks.get(name, pytest.mark.exhaustive)) for name in architectures.SWEPT]


def layer_names(module):
    """Of every matrix and every stack of experts in the text model."""
    names = set()
    for name, weight in module.named_parameters():
        owner, _, own = name.rpartition(".")
        if weight.requires_grad and not isinstance(module.get_submodule(owner), nn.Conv1d):
            if weight.ndim == 3:
                names.add(f"experts.{own}")
            elif weight.ndim == 2 and own == "weight":
                names.add(owner.rpartition(".")[2])
    return names | {"lm_head"}


@pytest.mark.parametrize("name", cases("mistral3", "phi3/longrope", slow=IN_FULL | {"nemotron_h", "deepseek_v3"}))
def test_full_fine_tuning(name, tmp_path):
    base = architectures.save(tmp_path / "base", name)
    model = sweep.check_full(base, tmp_path / "float32")
    assert (model.plain_reason is None) == (name in architectures.FAST), model.plain_reason
    assert model.has_exact_cache and model.has_kernels == (why_no_kernels(torch.float32) is None)
    sweep.check_bfloat16(base, tmp_path / "bfloat16")


@pytest.mark.parametrize("name", cases("qwen3_moe", slow=MAIN | ON_DEFAULT_LAYERS))
def test_lora_on_the_default_layers(name, tmp_path):
    base = architectures.save(tmp_path / "base", name)
    sweep.check_lora(base, tmp_path)
    sweep.assert_same_model(tmp_path / "merged", base)


@pytest.mark.parametrize("name", cases("gemma3_text", slow=ON_EVERY_LAYER | {"qwen3_moe", "qwen3_5", "gpt_oss"}))
def test_lora_on_every_layer_that_is_not_refused(name, tmp_path):
    base, refused = architectures.save(tmp_path / "base", name), REFUSED.get(name, set())
    for target in refused:
        with pytest.raises(InputError, match=rf"\.{target} can't take an adapter"):
            add_adapter(load_module(base), LoraConfig(rank=2, targets=[target]))
    sweep.check_lora(base, tmp_path, sorted(layer_names(load_module(base)) - refused))
