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
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk top_k_experts linear_num_key_heads "
    "eos_token_id pad_token_id linear_num_heads o_groups",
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
    built = named_class(name)._from_config(config(name, **options), dtype=torch.float32).eval()
    for weight in built.state_dict().values():
        if weight.is_floating_point() and weight.numel() and weight.min() == weight.max():
            weight.add_(0.05 * torch.randn_like(weight))
    built.get_output_embeddings().weight.data.mul_(0.3)  # or a tied one would all but surely repeat the last token
    return built


def save(folder, name, **options):
    module(name, **options).save_pretrained(folder)
    return folder
