"""Attention over a packed batch, registered with transformers so that its own model classes call it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from tidemill.model.cpu.kernels import path_attention
from tidemill.model.flex import FlexTree
from tidemill.model.layout import Layout, PathTable

IMPLEMENTATION = "tidemill"

KeyValueSink = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Called by each layer in turn with its new keys and values, [rows, heads, dim]. Returns those of all slots."""
_Chunk = tuple[Tensor, Tensor, Tensor, Tensor]  # query, keys, values and mask

# What models pass to every attention function, whether or not it matters there.
_WITHOUT_EFFECT = {"position_ids", "use_cache", "cache_position", "dropout", "is_causal", "output_router_logits"}
# The most elements of a `PathTable`'s keys that are gathered at once.
_MAX_GATHERED = 2**28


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
    if isinstance(layout, FlexTree):
        return layout.attend(query, key, value, sliding_window, scale, softcap).transpose(1, 2).contiguous(), None
    # The kernel takes keys and values of one width, which those of latent attention are not.
    if isinstance(layout, PathTable) and layout.uses_kernel and keys.shape == values.shape:
        rows = query[0].transpose(0, 1)
        output = path_attention(rows, keys, values, layout.table, layout.columns, sliding_window, scale, softcap)
        return output[None], None
    grouped = query[0].unflatten(0, (key.shape[1], -1))
    if isinstance(layout, PathTable):
        chunks = _by_path(layout, grouped, keys, values, sliding_window)
        output = torch.cat([_attend(*chunk, scale, softcap) for chunk in chunks])
    else:
        chunks = _by_tile(layout, grouped, keys, values, sliding_window)
        output = torch.cat([_attend(*chunk, scale, softcap).permute(2, 0, 1, 3) for chunk in chunks])
    return output.flatten(1, 2)[None].contiguous(), None


def _by_tile(layout: Layout, query: Tensor, keys: Tensor, values: Tensor, window: int | None) -> Iterator[_Chunk]:
    """`query` and each chunk's query are [kv_heads, group, rows, dim]; keys and values [slots, kv_heads, dim]."""

    def tiles_of(states: Tensor) -> list[Tensor]:
        # One gather and one split: slicing tile by tile would cost a full-size gradient for every tile.
        tiles = states.index_select(0, layout.key_slots).split(layout.key_counts)
        return [tile.transpose(0, 1)[:, None].expand(-1, query.shape[1], -1, -1) for tile in tiles]

    masks = layout.masks(window, query.dtype)
    return zip(query.split(layout.row_counts, dim=2), tiles_of(keys), tiles_of(values), masks, strict=True)


def _by_path(layout: PathTable, query: Tensor, keys: Tensor, values: Tensor, window: int | None) -> Iterator[_Chunk]:
    """Each chunk's query is [rows, kv_heads, group, dim], so heads that share their keys read them once."""
    rows = max(1, _MAX_GATHERED // (layout.table.shape[1] * keys.shape[1] * keys.shape[2]))
    whole = query.permute(2, 0, 1, 3), layout.table, layout.mask(window, query.dtype)[:, None, None]
    for queries, table, mask in zip(*(each.split(rows) for each in whole), strict=True):
        yield queries, keys[table].transpose(1, 2), values[table].transpose(1, 2), mask


def _attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float, cap: float | None) -> Tensor:
    if cap is None:
        return F.scaled_dot_product_attention(query, keys, values, attn_mask=mask, scale=scale)
    scores = torch.tanh(query @ keys.mT * (scale / cap)) * cap + mask
    return scores.softmax(-1, dtype=torch.float32).to(values.dtype) @ values


AttentionInterface.register(IMPLEMENTATION, attend)
