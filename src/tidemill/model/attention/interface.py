"""Attention over a packed batch, registered with transformers so that its own model classes call it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from tidemill.model.attention.decoding import decode_attention
from tidemill.model.attention.flex import FlexTree
from tidemill.model.attention.layout import Layout, PathTable
from tidemill.model.attention.tiled import tiled_attention

IMPLEMENTATION = "tidemill"

KeyValueSink = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Called by each layer in turn with its new keys and values, [rows, heads, dim]. Returns those of all slots."""

# What models pass to every attention function, whether or not it matters there.
_WITHOUT_EFFECT = {"position_ids", "use_cache", "cache_position", "dropout", "is_causal", "output_router_logits"}


@dataclass
class ForwardContext:
    """The context of one forward pass, handed down through the model to its attention layers."""

    layout: Layout | PathTable | FlexTree
    cache: KeyValueSink | None = None
    windows: list[int | None] = field(default_factory=list)
    """The sliding window of each layer that has called so far."""
    ignored: set[str] = field(default_factory=set)
    """Arguments that a layer passed and that this attention doesn't implement."""


def attend(
    module: torch.nn.Module,
    query: Tensor,  # [1, heads, rows, dim]
    key: Tensor,  # [1, kv_heads, rows, dim]
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tidemill_pass: ForwardContext,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,  # attention sinks, [heads]
    **others: Any,
) -> tuple[Tensor, None]:
    tidemill_pass.windows.append(sliding_window)
    others["attention_mask"] = attention_mask
    tidemill_pass.ignored |= {k for k, v in others.items() if v is not None and v is not False} - _WITHOUT_EFFECT

    layout, scale = tidemill_pass.layout, query.shape[-1] ** -0.5 if scaling is None else scaling
    if isinstance(layout, FlexTree):
        output = layout.attend(query, key, value, sliding_window, scale, softcap, s_aux)
        return output.transpose(1, 2).contiguous(), None
    rows, keys, values = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    if tidemill_pass.cache is not None:
        keys, values = tidemill_pass.cache(keys, values)
    arguments = rows, keys, values, sliding_window, scale, softcap, s_aux
    output = tiled_attention(layout, *arguments) if isinstance(layout, Layout) else decode_attention(layout, *arguments)
    return output[None].contiguous(), None


AttentionInterface.register(IMPLEMENTATION, attend)
