"""Attention over a `Layout`, registered with transformers so that its own model classes call it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from tidemill.model.layout import Layout

IMPLEMENTATION = "tidemill"

KeyValueSink = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Called by each layer in turn with its new keys and values, [rows, heads, dim]. Returns those of all slots."""

# What models pass to every attention function, whether or not it matters there.
_WITHOUT_EFFECT = {"position_ids", "use_cache", "cache_position", "dropout", "is_causal", "output_router_logits"}


@dataclass
class Pass:
    """One forward pass, handed down through the model to its attention layers."""

    layout: Layout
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
    tidemill_pass: Pass,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    tidemill_pass.windows.append(sliding_window)
    others["attention_mask"] = attention_mask
    tidemill_pass.ignored |= {k for k, v in others.items() if v is not None and v is not False} - _WITHOUT_EFFECT

    layout = tidemill_pass.layout
    keys, values = key[0].transpose(0, 1), value[0].transpose(0, 1)
    if tidemill_pass.cache is not None:
        keys, values = tidemill_pass.cache(keys, values)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    # One gather and one split each: slicing tile by tile would cost a full-size gradient for every tile.
    tiles = zip(
        query[0].unflatten(0, (key.shape[1], -1)).split(layout.row_counts, dim=2),
        keys.index_select(0, layout.key_slots).split(layout.key_counts),
        values.index_select(0, layout.key_slots).split(layout.key_counts),
        layout.masks(sliding_window, query.dtype),
        strict=True,
    )
    output = torch.cat([_attend_tile(*tile, scale, softcap).permute(2, 0, 1, 3) for tile in tiles])
    return output.flatten(1, 2)[None].contiguous(), None


def _attend_tile(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float, cap: float | None) -> Tensor:
    """`query` and the result are [kv_heads, heads of each, rows, dim]; keys and values [keys, kv_heads, dim]."""
    keys, values = (each.transpose(0, 1)[:, None].expand(-1, query.shape[1], -1, -1) for each in (keys, values))
    if cap is None:
        return F.scaled_dot_product_attention(query, keys, values, attn_mask=mask, scale=scale)
    scores = torch.tanh(query @ keys.mT * (scale / cap)) * cap + mask
    return scores.softmax(-1, dtype=torch.float32).to(values.dtype) @ values


AttentionInterface.register(IMPLEMENTATION, attend)
