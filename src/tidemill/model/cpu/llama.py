"""What is fused for Llama-like models alone: the rotary embedding, and a whole decode step.

Both are used only if they have just reproduced the model's own pass.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tidemill.model.attention.interface import ForwardContext, attend
from tidemill.model.attention.layout import Layout, PathTable
from tidemill.model.attention.spans import Span
from tidemill.model.cpu.decode_step import DecodeStep, Unsuited
from tidemill.model.cpu.elementwise import rotate
from tidemill.model.loading.layers import RMSNorm
from tidemill.model.loading.probes import probe_tokens

# A probe can't show what a model does only far into a sequence, or only to large values. These are known to do nothing.
_MODEL_TYPES = ("llama", "ministral", "mistral", "qwen2", "qwen3", "smollm3")
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}


@torch.no_grad()
def fuse(module: Any, dtype: torch.dtype, norms: Mapping[nn.Module, RMSNorm], mlps: set[nn.Module]) -> DecodeStep:
    """Of a module on the fast path, with those norms and SwiGLU layers. Raises `Unsuited`, and then changes nothing."""
    if module.config.model_type not in _MODEL_TYPES:
        raise Unsuited(f"it serves only these model types: {', '.join(_MODEL_TYPES)}")
    model, tokens, cache = module.base_model, probe_tokens(module), list[Tensor]()
    if not all(layer.mlp in mlps for layer in model.layers):
        raise Unsuited("a layer's MLP is not SwiGLU")
    slots, layout = torch.arange(len(tokens)), Layout([Span(np.arange(len(tokens)), len(tokens))], tokens.device)

    def keep(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        cache.extend(torch.cat([each[:-2], torch.zeros_like(each[-2:])]) for each in (keys, values))
        return keys, values

    def last_two(forward: ForwardContext) -> Tensor:
        return model(tokens[None], position_ids=slots[None], use_cache=False, tidemill_pass=forward)[0][0, -2:]

    expected = last_two(own := ForwardContext(layout, keep))
    step = DecodeStep(model, dtype, norms, own.windows)
    decoded = step(tokens[-2:], PathTable(slots.expand(2, -1), slots[-2:, None], len(tokens), True), cache)
    for layer, window in zip(model.layers, own.windows, strict=True):
        layer.self_attn.forward = partial(_attention, layer.self_attn, window)
    errors = torch.stack([decoded, last_two(ForwardContext(layout))]).float() - expected
    if not errors.norm() <= _TOLERANCE[dtype] * expected.float().norm():
        for layer in model.layers:
            del layer.self_attn.forward
        raise Unsuited("it gives other results than the model's own pass")
    return step


def _attention(
    layer: Any, window: int | None, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **others: Any
) -> tuple[Tensor, None]:
    if "tidemill_pass" not in others:
        return type(layer).forward(layer, hidden_states, position_embeddings, **others)

    def heads_of(name: str) -> Tensor:
        states = getattr(layer, f"{name}_proj")(hidden_states).view(hidden_states.shape[1], -1, layer.head_dim)
        if norm := getattr(layer, f"{name}_norm", None):
            states = norm(states)
        if name != "v" and getattr(layer, "use_rope", True):
            states = rotate(states, *(each[0] for each in position_embeddings))
        return states.transpose(0, 1)[None]

    options = {"tidemill_pass": others["tidemill_pass"], "scaling": layer.scaling, "sliding_window": window}
    output, _ = attend(layer, heads_of("q"), heads_of("k"), heads_of("v"), None, **options)
    return layer.o_proj(output.flatten(2)), None
