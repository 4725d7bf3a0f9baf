"""Folders with the shapes of released models, a tiny tokenizer and no weights."""

import torch
from transformers import AutoConfig

from tests import tiny
from tidemill.model.loading.pretrained import blank_module
from tidemill.run.config import DataConfig, EngineConfig, ModelConfig, RewardConfig, RunConfig
from tidemill.run.memory.advice import changed
from tidemill.run.memory.job import Job
from tidemill.run.memory.measuring import model_shape
from tidemill.trainer.checkpoint import safetensors_header


def _qwen3(width, mlp, layers, heads, **more):
    sizes = {"hidden_size": width, "intermediate_size": mlp, "num_hidden_layers": layers, "num_attention_heads": heads}
    return (
        {"model_type": "qwen3", "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40_960}
        | sizes
        | more
    )


SHAPES = {
    "qwen3-0.6b": _qwen3(1024, 3072, 28, 16, tie_word_embeddings=True),
    "qwen3-4b": _qwen3(2560, 9728, 36, 32, tie_word_embeddings=True),
    "qwen3-8b": _qwen3(4096, 12_288, 36, 32),
    "qwen3-32b": _qwen3(5120, 25_600, 64, 64),
    "qwen3-30b-a3b": _qwen3(2048, 6144, 48, 32, model_type="qwen3_moe", num_key_value_heads=4),
    "llama-8b": _qwen3(4096, 14_336, 32, 32, model_type="llama", vocab_size=128_256),
    "gemma3-12b": _qwen3(3840, 15_360, 48, 16, model_type="gemma3_text", head_dim=256, sliding_window=1024),
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
    "qwen3.5-9b": {"model_type": "qwen3_5_text"},
    "lfm2-2.6b": {"model_type": "lfm2", "full_attn_idxs": [2]},
    "kimi-linear": {"model_type": "kimi_linear", "num_experts": 16},
    "jamba": {"model_type": "jamba", "num_experts": 1, "attn_layer_period": 4, "attn_layer_offset": 3},
    "granite-4": {
        "model_type": "granitemoehybrid",
        "hidden_size": 2048,
        "mamba_n_heads": 64,
        "mamba_d_state": 128,
        "shared_intermediate_size": 8192,
        "num_local_experts": 0,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    },
}

LORA = {"model.lora.rank": 32}
TARGETS = {
    "LoRA on 8B": ("qwen3-8b", 32_768, LORA),
    "all of 4B, offloaded": ("qwen3-4b", 32_768, {"train.offload": True}),
    "all of 8B on 4 ranks": ("qwen3-8b", 32_768, {"train.ranks": 4}),
    "all of 32B on 16 ranks": ("qwen3-32b", 32_768, {"train.ranks": 16}),
    "LoRA on 32B on 2 ranks": ("qwen3-32b", 32_768, LORA | {"train.ranks": 2}),
}
"""What fits GPUs of 80 GB: a model, the tokens of a sequence, and settings."""


def save(folder, name, **changes):
    AutoConfig.for_model(**SHAPES[name] | changes).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def add_zero_weights(folder):
    """In bfloat16, as a sparse file, which takes no disk."""
    weights = dict(blank_module(folder, torch.device("meta"), torch.bfloat16).named_parameters())
    with (folder / "model.safetensors").open("wb") as file:
        file.write(safetensors_header(weights, "BF16"))
        file.truncate(file.tell() + sum(each.nbytes for each in weights.values()))
    return folder


def job(folder, tokens, settings):
    """A trainer whose micro-batches have this many tokens, and whose engine is elsewhere."""
    model, engine = (
        ModelConfig(name=str(folder), context_length=tokens),
        EngineConfig(kind="vllm", urls=["http://engine"]),
    )
    config = RunConfig(model=model, data=DataConfig(train="tasks"), reward=RewardConfig(name="number"), engine=engine)
    usual = {"rollout.max_new_tokens": tokens, "train.micro_batch_tokens": tokens}
    return changed(Job(config, model_shape(folder, []), {}, 1, 0, tokens), usual | settings)
