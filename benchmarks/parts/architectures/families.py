"""Random models of several families, with equal numbers of parameters.

Each has its family's mix of layers and its head sizes. At a width of 1,024, Qwen3.5's layers are those of its 0.8B
model, and that sets the size. The others' MLPs or experts are as wide as it takes to match it.
"""

from typing import Any

VOCABULARY = 4096
_LAYERS, _EXPERTS, _ACTIVE = 4, 32, 4
_DELTA_LAYERS = ["linear_attention"] * 3 + ["full_attention"]


def _heads(width: int, head_dim: int, group: int) -> dict[str, int]:
    heads = width // head_dim
    return {"num_attention_heads": heads, "num_key_value_heads": max(1, heads // group), "head_dim": head_dim}


def options(family: str, width: int, mlp: int) -> dict[str, Any]:
    """Of its config. `mlp` is the width of an MLP or an expert."""
    delta = _heads(2 * width, 256, 4) | {"layer_types": _DELTA_LAYERS, "linear_num_value_heads": width // 64}
    experts = {"num_experts_per_tok": _ACTIVE, "moe_intermediate_size": mlp}
    mamba = {"mamba_n_heads": width // 32, "mamba_d_head": 64, "mamba_d_state": 128, "mamba_n_groups": 1}
    own = {
        "llama": _heads(width, 64, 4),
        "qwen3_5_text": delta | {"linear_num_key_heads": width // 64},
        "qwen3_next": delta
        | experts
        | {"linear_num_key_heads": width // 128, "num_experts": _EXPERTS, "shared_expert_intermediate_size": mlp},
        "kimi_linear": experts
        | _heads(width, 64, 1)
        | {"layer_types": _DELTA_LAYERS, "linear_num_heads": width // 64, "kv_lora_rank": width // 4}
        | {"num_experts": _EXPERTS, "num_experts_per_token": _ACTIVE, "mlp_layer_types": ["sparse"] * _LAYERS},
        "lfm2": _heads(width, 64, 2)
        | {"layer_types": ["conv", "conv", "full_attention", "conv"], "block_auto_adjust_ff_dim": False},
        "gpt_oss": _heads(3 * width // 2, 64, 6)
        | {"num_local_experts": _EXPERTS, "num_experts_per_tok": _ACTIVE, "sliding_window": 128},
        "deepseek_v3": experts
        | {"num_attention_heads": width // 64, "num_key_value_heads": width // 64, "first_k_dense_replace": 0}
        | {"q_lora_rank": width // 4, "kv_lora_rank": width // 8, "n_routed_experts": _EXPERTS},
        "granitemoehybrid": mamba
        | _heads(width, 64, 4)
        | {"layer_types": _DELTA_LAYERS, "num_local_experts": 0, "shared_intermediate_size": mlp},
        "jamba": _heads(width, 64, 4) | {"attn_layer_period": 4, "attn_layer_offset": 3, "num_experts": 1},
    }[family]
    sizes = {"hidden_size": width, "intermediate_size": mlp, "num_hidden_layers": _LAYERS, "vocab_size": VOCABULARY}
    return sizes | {"tie_word_embeddings": True, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | own


def build(family: str, width: int) -> Any:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    def module(family: str, mlp: int, device: str) -> Any:
        with torch.device(device):
            return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **options(family, width, mlp)))

    wanted = module("qwen3_5_text", 7 * width // 2, "meta").num_parameters()
    narrow, wider = (module(family, mlp, "meta").num_parameters() for mlp in (4, 8))
    torch.manual_seed(0)
    return module(family, 4 + 4 * round((wanted - narrow) / (wider - narrow)), "cpu")
