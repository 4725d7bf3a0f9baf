"""Attention of a `PathTable`'s rows: through a kernel that reads the cache in place, or else over copies of it."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from tidemill.core.errors import first_line
from tidemill.model.attention.layout import PathTable
from tidemill.model.cpu.kernels import path_attention

# The most elements of keys that are gathered at once.
_MAX_GATHERED = 2**28
_PROBE_KEYS = 1100


def decode_attention(
    layout: PathTable,
    query: Tensor,  # [rows, heads, dim], as is the result
    keys: Tensor,  # [slots, kv_heads, dim]
    values: Tensor,
    window: int | None,
    scale: float,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    if layout.uses_kernel and query.is_cuda:
        from tidemill.model.attention.paged import paged_attention

        return paged_attention(query, keys, values, layout.table, layout.columns, window, scale, cap, sinks)
    if layout.uses_kernel:
        return path_attention(query, keys, values, layout.table, layout.columns, window, scale, cap, sinks)

    def attend(queries: Tensor, table: Tensor, mask: Tensor) -> Tensor:
        """`queries` are [rows, kv_heads, group, dim], so heads that share their keys read them once."""
        own_keys, own_values = keys[table].transpose(1, 2), values[table].transpose(1, 2)
        if cap is None and sinks is None:
            return F.scaled_dot_product_attention(queries, own_keys, own_values, attn_mask=mask, scale=scale)
        scores = (queries @ own_keys.mT).float() * scale
        scores = (torch.tanh(scores / cap) * cap if cap else scores) + mask
        lse = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:
            lse = lse.logaddexp(sinks.float().view(*queries.shape[1:3], 1))
        return (scores - lse).exp().to(values.dtype) @ own_values

    rows = max(1, _MAX_GATHERED // (layout.table.shape[1] * keys.shape[1] * keys.shape[2]))
    whole = query.unflatten(1, (keys.shape[1], -1)), layout.table, layout.mask(window, query.dtype)[:, None, None]
    chunks = zip(*(each.split(rows) for each in whole), strict=True)
    return torch.cat([attend(*chunk) for chunk in chunks]).flatten(1, 2)


@cache
def why_no_cuda_kernel(dtype: torch.dtype, kv_heads: int, dim: int) -> str | None:
    """Why the kernel can't serve on this machine, as a clause, or None if it has just given the right result."""
    keys = torch.arange(_PROBE_KEYS * kv_heads * dim, device="cuda").sin().view(_PROBE_KEYS, kv_heads, dim).to(dtype)
    table = torch.arange(_PROBE_KEYS, device="cuda").flip(0).expand(2, -1)
    columns = torch.tensor([[2], [_PROBE_KEYS - 1]], device="cuda")

    def attend(uses_kernel: bool) -> Tensor:
        layout = PathTable(table, columns, _PROBE_KEYS, uses_kernel)
        return decode_attention(layout, keys[:2], keys, keys.flip(2), None, dim**-0.5, None, None)

    try:
        found = attend(uses_kernel=True)
    except Exception as error:  # Triton may be missing, or lack a C compiler or Python's headers
        return f"Triton can't run them ({first_line(error)})"
    return None if torch.allclose(found, attend(uses_kernel=False), atol=0.03) else "they give a wrong result here"
