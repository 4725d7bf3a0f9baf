"""Small random checkpoints of today's architectures, with the head shapes of the real ones.

Each is its class's default config, made small: so it has whatever kinds of layer the real one has.
"""

import copy

import torch
import transformers
from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto

VOCABULARY, WIDTH, WINDOW = 272, 256, 12

# Each config takes those of these that it has.
_SMALL = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    WIDTH: "hidden_size n_embd d_model out_hidden_size lru_width",
    WINDOW: "sliding_window attention_chunk_size attention_window_size index_topk",
    512: "max_position_embeddings n_positions",
    96: "intermediate_size intermediate_size_mlp dense_intermediate_size ffn_dim ffn_hidden_size q_lora_rank "
    "prefix_dense_intermediate_size",
    64: "kv_lora_rank mamba_head_dim mamba_d_head o_lora_rank index_head_dim",
    32: "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size "
    "shared_intermediate_size expert_ffn_hidden_size hidden_size_per_layer_input",
    16: "state_size ssm_state_size mamba_d_state chunk_size mamba_chunk_size index_n_heads",
    8: "mamba_num_heads mamba_n_heads",
    4: "num_attention_heads n_head n_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_value_heads",
    2: "num_key_value_heads num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts "
    "linear_num_key_heads eos_token_id pad_token_id linear_num_heads o_groups",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers bos_token_id",
    0: "num_kv_shared_layers",
    0.05: "initializer_range",
}
_TOWER = {
    WIDTH: "out_hidden_size projector_input_dim projector_output_dim vision_output_dim",
    32: "hidden_size embed_dim intermediate_size",
    16: "head_dim num_position_embeddings position_embedding_size global_head_dim",
    2: "num_attention_heads num_key_value_heads num_heads",
    1: "num_hidden_layers depth",
}
_DEPTHS = ("num_hidden_layers", "n_layer", "num_layers")
_LAYER_KINDS = ("layer_types", "mlp_layer_types", "layers_block_type", "indexer_types")


_TIED, _UNTIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}
_WINDOWED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 16}
_LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 32, "long_factor": [4.0] * 32}
_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}


def _heads(heads, kv_heads, head_dim):
    return {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}


def _layers(*kinds):
    return {"layer_types": list(kinds), "num_hidden_layers": len(kinds)}


# The last two layers read the keys and values of the first two.
_SHARING = _layers(*_WINDOWED["layer_types"] * 2) | {"num_kv_shared_layers": 2}

# By the path that they take. A name after a slash is a second model of the same type.
RECURRENT = {
    "qwen3_next": {},
    "qwen3_5": _UNTIED,
    "qwen3_5/tied": _heads(4, 1, 256) | _TIED,
    "qwen3_5_moe": {},
    "kimi_linear": {},
    "olmo_hybrid": {},
    "lfm2": _layers("conv", "full_attention"),
    "lfm2_moe": _layers("conv", "full_attention"),
    "lfm2_vl": _layers("conv", "full_attention"),
    "lfm3": {},
    "nemotron_h": {},
    "granitemoehybrid": _layers("linear_attention", "full_attention"),
    "falcon_h1": {"mamba_d_ssm": 512},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 8},
}
FAST = {
    "llama": _heads(8, 2, 128) | _UNTIED,
    "llama/tied": _heads(8, 2, 64) | _TIED,
    "qwen2": _heads(7, 1, 128) | _TIED,
    "qwen3": _heads(8, 2, 128) | _TIED,
    "qwen3/yarn": _heads(8, 1, 128) | _UNTIED | {"rope_parameters": _YARN},
    "qwen3_moe": _heads(8, 1, 128),
    "qwen2_5_vl": _heads(2, 1, 128),
    "qwen3_vl": _heads(4, 1, 128) | _TIED,
    "qwen3_vl_moe": _heads(4, 1, 128) | _UNTIED,
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _heads(4, 1, 256),
    "gemma3": _heads(4, 2, 256),
    "gemma3n_text": _SHARING | {"intermediate_size": 96, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4": _SHARING | _heads(2, 1, 256),
    "gemma4_text": _EXPERTS | {"enable_moe_block": True, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gemma4_unified": {},
    "mistral": _heads(4, 1, 128),
    "mixtral": {},
    "ministral": _heads(4, 1, 128) | _WINDOWED,
    "ministral3": {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.5}},
    "mistral3": _heads(4, 1, 128) | _UNTIED,
    "mistral4": {},
    "deepseek_v2": {},
    "deepseek_v3": {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "glm4": _heads(16, 1, 128),
    "glm4_moe": _heads(12, 1, 128),
    "glm4_moe_lite": {},
    "olmo3": {},
    "phi3": _TIED,
    "granite": {"logits_scaling": 2.0, "attention_multiplier": 0.02, "embedding_multiplier": 3.0} | _TIED,
    "granitemoe": {},
    "smollm3": {"no_rope_layers": [1, 0]},
    "seed_oss": _heads(10, 1, 128),
    "exaone4": {},
    "cohere2": {},
    "ernie4_5_moe": {},
    "minimax_m2": {},
    "apertus": {},
    "afmoe": {},
    "laguna": {},
    "gpt_oss": _heads(8, 1, 64),
} | RECURRENT
PLAIN = {
    "qwen4": {},
    "qwen4_moe": {},
    "llama4": {"floor_scale": 8},
    "deepseek_v32": {},
    "deepseek_v4": {},
    "glm_moe_dsa": {},
    "phi3/longrope": {"original_max_position_embeddings": WINDOW, "rope_parameters": _LONGROPE},
}
SWEPT = FAST | PLAIN


def _sizes(default, table):
    return {key: size for size, keys in table.items() for key in keys.split() if key in default}


def _text_options(kind):
    """Keeps one layer of each kind."""
    default = kind().to_dict()
    options = _sizes(default, _SMALL)
    if default.get("sliding_window") is None:
        options.pop("sliding_window", None)
    if default.get("kv_lora_rank"):
        options["num_key_value_heads"] = options["num_attention_heads"]
    lists = {key: default[key] for key in _LAYER_KINDS if isinstance(default.get(key), list)}
    layers = list(zip(*lists.values(), strict=False))
    kept = sorted({layers.index(each) for each in layers})
    kept = kept if len(kept) > 1 else [0, 1]
    depth = len(layers) or default.get("num_hidden_layers")
    for key, value in default.items():
        if isinstance(value, list) and len(value) == depth and depth > kept[-1]:
            options[key] = [value[index] for index in kept]
    return options | {key: len(kept) for key in _DEPTHS if key in default}


def config(name, vision=None, outer=None, **text):
    kind = CONFIG_MAPPING[name]
    if "text_config" not in kind.sub_configs:
        return kind(**_text_options(kind) | copy.deepcopy(text))
    default = kind()
    options = {key: 3 for key in default.to_dict() if key.endswith(("_token_id", "_token_index"))}
    options = {key: VOCABULARY - number for number, key in enumerate(options, 1) if key[:3] not in ("eos", "pad")}
    for key in kind.sub_configs:
        if (part := getattr(default, key)) is not None:
            own = {"model_type": part.model_type}
            if key == "text_config":
                options[key] = own | _text_options(type(part)) | copy.deepcopy(text)
            else:
                options[key] = own | _sizes(part.to_dict(), _TOWER) | (vision or {})
    tied = {key: text[key] for key in ["tie_word_embeddings"] if key in text}
    return kind(**options | tied | (outer or {}))


def named_class(name):
    """The class that a released checkpoint of this type names."""
    classes = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    return getattr(transformers, classes[name])


def module(name, **options):
    """No weight or routing bias keeps the constant that it starts as, since that would hide its misuse."""
    torch.manual_seed(0)
    name, options = name.partition("/")[0], SWEPT.get(name, {}) | options
    built = named_class(name)._from_config(config(name, **options), dtype=torch.float32).eval()
    for weight in built.state_dict().values():
        if weight.is_floating_point() and weight.numel() and weight.min() == weight.max():
            weight.add_(0.05 * torch.randn_like(weight))
    built.get_input_embeddings().weight.data[2].normal_(0, 0.05)  # the padding token is the end token, and is in use
    built.get_output_embeddings().weight.data.mul_(0.3)  # or a tied one would all but surely repeat the last token
    return built


def save(folder, name, **options):
    module(name, **options).save_pretrained(folder)
    return folder
