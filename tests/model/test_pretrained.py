"""Checkpoints and adapters as they come: those that load and are saved again, and those that are refused."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from tests import architectures, sweep, tiny
from tidemill.core.errors import InputError
from tidemill.model.adapter import add_adapter
from tidemill.model.config import LoraConfig, ModelConfig
from tidemill.model.language_model import LanguageModel, load_frozen, load_model
from tidemill.model.loading.architecture import check_loadable
from tidemill.model.loading.pretrained import load_module
from tidemill.model.loading.saving import save_module
from tidemill.trainer.config import TrainerConfig
from tidemill.trainer.optimizer import read_weights
from tidemill.trainer.trainer import Trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TOKENS = torch.arange(3, 30)[None]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@torch.no_grad()
def logits(module):
    return module(input_ids=TOKENS, use_cache=False).logits.float()


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_weights(file, edit):
    save_file(edit({name: each.clone() for name, each in load_file(file).items()}), file, {"format": "pt"})


def load(folder, name=None, **options):
    return load_model(folder, ModelConfig(name=str(name or folder), device="cpu", **options))


def peft_adapter(module, folder, with_embeddings=False, **options):
    """One that changes the logits, saved by peft itself. Returns them."""
    torch.manual_seed(0)
    wrapped = peft.get_peft_model(module, peft.LoraConfig(r=2, **options)).eval()
    for weight in wrapped.parameters():
        if weight.requires_grad:
            weight.data.add_(0.03 * torch.randn_like(weight))
    wrapped.save_pretrained(folder, save_embedding_layers=with_embeddings)
    return logits(wrapped)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("t5", {}, '"t5" model is not a causal language model'),
        ("bart", {}, '"bart" model is not a causal language model'),
        ("bert", {"architectures": ["BertForMaskedLM"]}, "BertForMaskedLM is not a causal language model"),
        ("diffusion_gemma", {}, '"diffusion_gemma" model is not a causal language model'),
        ("rwkv", {}, '"rwkv" model changes its own weights'),
        ("gemma3_text", {"use_bidirectional_attention": True}, "attend to later ones"),
        ("llama", {"is_causal": False}, "attend to later ones"),
        ("qwen3", {"architectures": ["Qwen3ForSequenceClassification"]}, "Qwen3ForSequenceClassification is not"),
        ("qwen2", {"architectures": ["DreamModel"], "auto_map": {"AutoModel": "a.B"}}, "DreamModel is the model's own"),
        ("qwen3", {"quantization_config": {"quant_method": "awq"}}, "quantised with awq"),
        ("qwen3", {"quantization_config": {"quant_method": "bitsandbytes"}}, "quantised with bitsandbytes"),
    ],
)
def test_what_the_config_shows_to_be_unfit_is_refused_without_weights(kind, changes, message, tmp_path):
    AutoConfig.for_model(kind).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(InputError, match=message):
        check_loadable(tmp_path)


def test_a_model_whose_logits_depend_on_later_tokens_is_refused(tmp_path):
    with pytest.raises(InputError, match="BertLMHeadModel is not a causal language model"):
        load(architectures.save(tmp_path, "bert"))


def test_a_checkpoint_that_lacks_a_weight_is_refused(tmp_path):
    tiny.module().model.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"lacks 1 of the weights of a LlamaForCausalLM, such as lm_head\.weight"):
        load(tmp_path)


def test_a_tower_that_the_checkpoint_lacks_is_not_saved_at_random(tmp_path):
    base = architectures.save(tmp_path / "base", "qwen3_vl")
    edit_weights(base / "model.safetensors", lambda weights: {k: v for k, v in weights.items() if "visual" not in k})
    save_module(load_module(base), tmp_path / "saved", torch.float32)
    torch.testing.assert_close(*(load_file(tmp_path / each / "model.safetensors") for each in ("saved", "base")))


def test_an_output_layer_of_its_own_is_kept_though_the_config_ties_it(tmp_path):
    tiny.module(vocab_size=272).save_pretrained(base := tmp_path / "base")
    edit_json(base / "config.json", tie_word_embeddings=True)
    model = load(base)
    assert sweep.gap(tiny.module(vocab_size=272), sweep.sampled(sweep.replica_of(model, base))) < sweep.TOLERANCE
    save_module(model.module, tmp_path / "saved", torch.float32)
    assert not AutoConfig.from_pretrained(tmp_path / "saved").tie_word_embeddings


def test_sampling_options_that_transformers_would_not_save_are_kept(tmp_path):
    tiny.module().save_pretrained(base := tmp_path / "base")
    edit_json(base / "generation_config.json", temperature=0.6, eos_token_id=[2, 5])
    save_module(load_module(base), tmp_path / "saved", torch.float32)
    saved = GenerationConfig.from_pretrained(tmp_path / "saved")
    assert (saved.temperature, saved.eos_token_id) == (0.6, [2, 5])


def assert_trains_dequantised(base, original, out):
    torch.testing.assert_close(logits(load_module(base)), logits(original), atol=1e-4, rtol=0)
    model, trainer = sweep.trained(base)
    save_module(model.module, out, model.dtype, trainer.checkpoint_weights())
    assert "quantization_config" not in (out / "config.json").read_text()
    assert sweep.gap(sweep.plain(out), sweep.sampled(sweep.replica_of(model, base))) < sweep.TOLERANCE


@pytest.mark.parametrize("name", ["qwen3", slow("mistral3")])
def test_fp8_weights_are_trained_and_saved_unquantised(name, tmp_path):
    def quantised(weights):
        for key in [key for key in weights if key.endswith("self_attn.q_proj.weight") and "vision" not in key]:
            weights[f"{key}_scale_inv"] = torch.full([size // 128 for size in weights[key].shape], 0.25)
            weights[key] = (weights[key] * 4).to(torch.float8_e4m3fn)
        return weights

    original = architectures.module(name)
    for layer in original.get_decoder().layers:
        layer.self_attn.q_proj.weight.data.mul_(4).copy_(layer.self_attn.q_proj.weight.to(torch.float8_e4m3fn)).div_(4)
    original.save_pretrained(base := tmp_path / "base")
    edit_weights(base / "model.safetensors", quantised)
    edit_json(base / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert_trains_dequantised(base, original, tmp_path / "saved")


def test_mxfp4_experts_are_trained_and_saved_unquantised(tmp_path):
    original = architectures.module("gpt_oss")
    weights, values = original.state_dict(), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for key in [key for key in weights if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        # Four bits for each value and two values in a byte, with a power of two for each 32 of them.
        codes = torch.randint(16, weights[key].mT.shape)
        weights.pop(key).mT.copy_(torch.cat([values, -values])[codes] / 64)
        weights[f"{key}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte().unflatten(-1, (-1, 16))
        weights[f"{key}_scales"] = torch.full(weights[f"{key}_blocks"].shape[:-1], 127 - 6).byte()
    original.save_pretrained(base := tmp_path / "base")
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    edit_json(base / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_trains_dequantised(base, original, tmp_path / "saved")


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "norm"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
        {"target_modules": ["q_proj"], "trainable_token_indices": [4, 5]},
        {"target_modules": "all-linear", "use_dora": True, "use_rslora": True, "lora_dropout": 0.5},
    ],
    ids=str,
)
def test_an_adapter_of_a_tied_model_is_merged_to_its_own_logits(options, tmp_path):
    tiny.module(tie_word_embeddings=True).save_pretrained(base := tmp_path / "base")
    expected = peft_adapter(sweep.plain(base), tmp_path / "adapter", **options)
    save_module(load_module(base, tmp_path / "adapter"), tmp_path / "merged", torch.float32)
    torch.testing.assert_close(logits(sweep.plain(tmp_path / "merged")), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda weights: {name.replace("layers.1", "blocks.1"): each for name, each in weights.items()},
            "no place for",
        ),
        (lambda weights: {name: each for name, each in weights.items() if "layers.1" not in name}, "it lacks"),
    ],
)
def test_an_adapter_that_does_not_fit_its_base_is_refused(edit, message, tmp_path):
    tiny.module().save_pretrained(base := tmp_path / "base")
    peft_adapter(sweep.plain(base), adapter := tmp_path / "adapter", target_modules=["q_proj"])
    edit_weights(adapter / "adapter_model.safetensors", edit)
    with pytest.raises(InputError, match=rf"{message} .*s\.1\.self_attn\.q_proj"):
        load_module(base, adapter)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens", "lm_head"], "with_embeddings": True},
        {"trainable_token_indices": [21, 22], "with_embeddings": True},
    ],
    ids=str,
)
def test_an_adapter_brings_the_tokens_that_were_added_for_it(options, is_tied, tmp_path):
    tiny.module(vocab_size=20, tie_word_embeddings=is_tied).save_pretrained(base := tmp_path / "base")
    (grown := sweep.plain(base)).resize_token_embeddings(40, mean_resizing=False)
    expected = peft_adapter(grown, tmp_path / "adapter", target_modules=["q_proj"], **options)
    torch.testing.assert_close(logits(load_module(base, tmp_path / "adapter")), expected, atol=1e-4, rtol=0)


def test_an_adapter_that_a_merge_would_change_is_refused(tmp_path):
    base = architectures.save(tmp_path / "base", "jamba")
    peft_adapter(sweep.plain(base), tmp_path / "adapter", target_modules=["dt_proj"], lora_alpha=2000)
    with pytest.raises(InputError, match="merging the adapter changes its logits"):
        load_module(base, tmp_path / "adapter")


def test_a_small_adapter_still_counts_in_a_frozen_bfloat16_model(tmp_path):
    tiny.module().bfloat16().save_pretrained(base := tmp_path / "base")
    peft_adapter(sweep.plain(base), adapter := tmp_path / "adapter", target_modules="all-linear", lora_alpha=1)
    config = ModelConfig(name=str(adapter), device="cpu", dtype="bfloat16")
    expected = peft.PeftModel.from_pretrained(sweep.plain(base), adapter).bfloat16().float()
    # In float32 again, where only the rounding of the weights shows.
    ours = load_frozen(base, config).module.float()
    ours.set_attn_implementation("eager")
    for module in (ours, expected.get_base_model()):
        module.model.rotary_emb = tiny.module().model.rotary_emb
    torch.testing.assert_close(logits(ours), logits(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["qwen3_5", slow("qwen3_5_moe"), slow("llama4"), slow("gemma3"), slow("laguna")])
def test_an_adapter_made_under_auto_model_for_causal_lm_loads_whole(name, tmp_path):
    """So are those of earlier releases."""
    base = architectures.save(tmp_path / "base", name)
    targets = ["q_proj", "down_proj", "lm_head"]
    expected = peft_adapter(AutoModelForCausalLM.from_pretrained(base), tmp_path / "adapter", target_modules=targets)
    module = load_module(base, tmp_path / "adapter")
    assert type(module) is architectures.named_class(name)
    torch.testing.assert_close(logits(module), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "rank"), [("qwen3_5", 2), slow("qwen3_5", 0), slow("gemma3", 2), slow("gemma3", 0)])
def test_an_earlier_releases_checkpoint_of_a_vision_model_resumes(name, rank, tmp_path):
    base, config = architectures.save(tmp_path / "base", name), TrainerConfig(algorithm="sft")
    module = AutoModelForCausalLM.from_pretrained(base)
    if rank:
        peft.get_peft_model(module, peft.LoraConfig(r=rank, lora_alpha=32, target_modules="all-linear"))
    earlier = Trainer(model := LanguageModel(module), config)
    sweep.step(earlier, samples := sweep.sampled(model), 1e-3)
    earlier.optimizer.begin_save(tmp_path).result()

    read_weights(tmp_path, evaluated := load(base, lora=LoraConfig(rank=rank)))
    moved = sweep.sampled(evaluated)
    assert sweep.gap(sweep.plain(base), moved) > 0.01
    sweep.assert_agree(earlier, moved)
    resumed = Trainer(load(base, lora=LoraConfig(rank=rank)), config)
    resumed.optimizer.load(tmp_path)
    for trainer in (earlier, resumed):
        sweep.step(trainer, samples[:1], 1e-4)  # with another gradient, so that Adam's memory matters
    torch.testing.assert_close(*(each.logprobs(samples)[0] for each in (earlier, resumed)), atol=1e-3, rtol=0)


def test_a_server_gets_an_adapter_under_the_names_of_the_checkpoints_class_alone(tmp_path):
    module = load_module(architectures.save(tmp_path / "base", "qwen3_5"))
    adapter = add_adapter(module, LoraConfig(rank=2))
    trained = {name: each for name, each in module.named_parameters() if each.requires_grad}
    adapter.save(tmp_path / "export", trained, "owner/base", for_server=True)
    names = load_file(tmp_path / "export/adapter_model.safetensors")
    assert len(names) == len(trained) and all(".model.language_model.layers." in name for name in names)


def test_a_model_whose_cache_keeps_to_a_window_that_it_lacks_is_sampled_without_it():
    model = LanguageModel(tiny.module(vocab_size=272, sliding_window=12))
    assert "cache" in model.plain_reason and model.module.config.sliding_window == 12
    assert sweep.gap(tiny.module(vocab_size=272), sweep.sampled(model)) < sweep.TOLERANCE
