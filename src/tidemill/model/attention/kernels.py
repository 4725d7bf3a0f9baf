"""Attention of some rows to one block of keys, forward and backward, with the log-sum-exp of each row's scores.

That sum joins the results of several blocks. `scaled_dot_product_attention` doesn't return it, so the operators behind
that function are called, as torch's context parallelism does. No other module calls them.

Queries and outputs are [rows, heads, dim], keys and values [keys, kv_heads, dim], and a log-sum-exp is [heads, rows].
The backward pass takes the output and the log-sum-exp over all the rows' blocks, and gives this block's gradients.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tidemill.core.errors import RunError
from tidemill.model.attention.tiling import Block, Boundaries, additive_mask

_ATEN: Any = torch.ops.aten
_WIDEST_FLASH_HEAD = 256
HELD_SCORES = {"cpu": 2**22, "mps": 2**24, "cuda": 2**26}
"""The most scores that `Kernel` holds at once."""

Gradients = tuple[Tensor, Tensor, Tensor]
"""Of the query, the keys and the values."""


@dataclass(frozen=True)
class Kernel:
    """In plain matrix products, some rows at a time. It serves every device and type, and soft-capped scores."""

    scale: float
    cap: float | None = None

    def forward(self, query: Tensor, keys: Tensor, values: Tensor, block: Block) -> tuple[Tensor, Tensor]:
        output, lse = torch.empty_like(query), query.new_empty(query.shape[1], len(query), dtype=torch.float32)
        for rows, seen, scores, _ in self._scores(query, keys, block):
            lse[:, rows] = (own := scores.logsumexp(-1, keepdim=True)).view(len(lse), -1)
            weights = scores.sub_(own).exp_().to(values.dtype)
            output[rows] = _unstacked(weights @ values[seen].transpose(0, 1), len(lse))
        return output, lse

    def backward(
        self, gradient: Tensor, query: Tensor, keys: Tensor, values: Tensor, output: Tensor, lse: Tensor, block: Block
    ) -> Gradients:
        heads, kv_heads = query.shape[1], keys.shape[1]
        of_query, (of_keys, of_values) = torch.empty_like(query), keys.new_zeros(2, *keys.shape, dtype=torch.float32)
        for rows, seen, scores, slopes in self._scores(query, keys, block):
            weights = scores.sub_(lse[:, rows].reshape(kv_heads, -1, 1)).exp_()
            of_output = _stacked(gradient[rows], kv_heads)
            of_values[seen] += (weights.to(values.dtype).mT @ of_output).transpose(0, 1)
            means = (of_output.float() * _stacked(output[rows], kv_heads)).sum(-1, keepdim=True)
            of_scores = weights.mul_(of_output @ values[seen].permute(1, 2, 0) - means).mul_(slopes).to(keys.dtype)
            of_query[rows] = _unstacked(of_scores @ keys[seen].transpose(0, 1), heads)
            of_keys[seen] += (of_scores.mT @ _stacked(query[rows], kv_heads)).transpose(0, 1)
        return of_query, of_keys, of_values

    def _scores(self, query: Tensor, keys: Tensor, block: Block) -> Iterator[tuple[slice, slice, Tensor, Any]]:
        """Some rows, the keys that they see, their scores, and each score's derivative by its product."""
        count = max(1, HELD_SCORES[query.device.type] // (query.shape[1] * len(keys)))
        for start in range(0, len(query), count):
            rows = slice(start, min(len(query), start + count))
            seen = slice(rows.stop if block.is_causal else None)
            products = _stacked(query[rows], keys.shape[1]) @ keys[seen].permute(1, 2, 0)
            scores, slopes = products.float().mul_(self.scale), self.scale
            if self.cap:
                slopes = (1 - scores.div_(self.cap).tanh_().square()).mul_(self.scale)  # type: ignore[assignment]
                scores.mul_(self.cap)
            by_row = scores.view(query.shape[1], rows.stop - start, -1)
            if block.is_causal:
                by_row[..., rows] += scores.new_full((rows.stop - start,) * 2, -torch.inf).triu_(1)
            elif block.mask is not None:
                by_row += block.mask[rows]
            yield rows, seen, scores, slopes


@dataclass(frozen=True)
class CpuFlash(Kernel):
    def forward(self, query: Tensor, keys: Tensor, values: Tensor, block: Block) -> tuple[Tensor, Tensor]:
        output, lse = _ATEN._scaled_dot_product_flash_attention_for_cpu(
            *_grouped(query, keys, values), is_causal=block.is_causal, attn_mask=block.mask, scale=self.scale
        )
        return output.permute(2, 0, 1, 3).flatten(1, 2), lse.flatten(0, 1)

    def backward(
        self, gradient: Tensor, query: Tensor, keys: Tensor, values: Tensor, output: Tensor, lse: Tensor, block: Block
    ) -> Gradients:
        groups = (keys.shape[1], -1)
        gradient, output = (each.unflatten(1, groups).permute(1, 2, 0, 3) for each in (gradient, output))
        of_query, of_keys, of_values = _ATEN._scaled_dot_product_flash_attention_for_cpu_backward(
            gradient,
            *_grouped(query, keys, values),
            output,
            lse.unflatten(0, groups),
            dropout_p=0.0,
            is_causal=block.is_causal,
            attn_mask=block.mask,
            scale=self.scale,
        )
        return (
            of_query.permute(2, 0, 1, 3).flatten(1, 2),
            of_keys.sum(1).transpose(0, 1),
            of_values.sum(1).transpose(0, 1),
        )


@dataclass(frozen=True)
class VarlenFlash(Kernel):
    """FlashAttention on CUDA, over the sequences of a variable-length block."""

    window: int | None = None

    def forward(self, query: Tensor, keys: Tensor, values: Tensor, block: Block) -> tuple[Tensor, Tensor]:
        assert block.boundaries
        states = query, keys, values
        return _ATEN._flash_attention_forward(*states, *block.boundaries, 0.0, True, False, **self._options)[:2]

    def backward(
        self, gradient: Tensor, query: Tensor, keys: Tensor, values: Tensor, output: Tensor, lse: Tensor, block: Block
    ) -> Gradients:
        assert block.boundaries
        seeds = query.new_empty(2, dtype=torch.uint64), query.new_empty((), dtype=torch.uint64)  # of no dropout
        states = gradient, query, keys, values, output, lse.contiguous()
        return _ATEN._flash_attention_backward(*states, *block.boundaries, 0.0, True, *seeds, **self._options)

    @property
    def _options(self) -> dict[str, Any]:
        left = self.window - 1 if self.window else -1
        return {"scale": self.scale, "window_size_left": left, "window_size_right": 0}


def choose_kernel(query: Tensor, scale: float, cap: float | None, window: int | None) -> Kernel:
    if cap is None and has_varlen_flash(query.device, query.dtype, query.shape[-1]):
        return VarlenFlash(scale, window=window)
    return CpuFlash(scale) if cap is None and query.is_cpu else Kernel(scale, cap)


@cache
def has_varlen_flash(device: torch.device, dtype: torch.dtype, dim: int) -> bool:
    if device.type != "cuda" or dtype != torch.bfloat16 or dim % 8 or dim > _WIDEST_FLASH_HEAD:
        return False
    sample = torch.empty(1, 1, 8, dim, device=device, dtype=dtype, requires_grad=True)
    with torch.enable_grad():  # on some GPUs, only the forward pass takes wide heads
        cuda: Any = torch.backends.cuda
        is_offered = cuda.can_use_flash_attention(cuda.SDPAParams(sample, sample, sample, None, 0.0, True, False))
    if is_offered and not is_right(VarlenFlash(dim**-0.5, window=5), device, dtype, dim):
        raise RunError(
            'This torch\'s FlashAttention gives wrong results here. Set model.dtype = "float32", and report it.'
        )
    return is_offered


def is_right(kernel: VarlenFlash, device: torch.device, dtype: torch.dtype, dim: int) -> bool:
    """Whether it agrees with plain products, forward and backward, on the last 3 of 9 tokens and 7 of 7."""
    generator = torch.Generator().manual_seed(0)
    shapes = (10, 4, dim), (10, 4, dim), (16, 2, dim), (16, 2, dim)
    gradient, query, key, value = (torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes)
    rows, keys = torch.arange(6, 16, device=device)[:, None], torch.arange(16, device=device)
    masked = (keys > rows) | (keys <= rows - (kernel.window or 16)) | ((keys < 9) & (rows >= 9))
    starts = torch.tensor([[0, 3, 10], [0, 9, 16]], dtype=torch.int32, device=device)

    def results(kernel: Kernel, block: Block) -> list[Tensor]:
        output, lse = kernel.forward(query, key, value, block)
        return [output, lse, *kernel.backward(gradient, query, key, value, output, lse, block)]

    found = results(kernel, Block(slice(None), is_causal=True, boundaries=Boundaries(starts[0], starts[1], 7, 9)))
    expected = results(Kernel(kernel.scale), Block(slice(None), additive_mask(masked, dtype)))
    return all((a.float() - b).norm() <= 0.05 * b.float().norm() for a, b in zip(found, expected, strict=True))


def _grouped(query: Tensor, keys: Tensor, values: Tensor) -> list[Tensor]:
    """As views of [kv_heads, group, rows or keys, dim]."""
    query = query.unflatten(1, (keys.shape[1], -1)).permute(1, 2, 0, 3)
    return [query, *(each.transpose(0, 1)[:, None].expand(-1, query.shape[1], -1, -1) for each in (keys, values))]


def _stacked(rows: Tensor, kv_heads: int) -> Tensor:
    """[kv_heads, group * rows, dim], so that heads that share their keys read them once."""
    return rows.transpose(0, 1).reshape(kv_heads, -1, rows.shape[-1])


def _unstacked(stacked: Tensor, heads: int) -> Tensor:
    return stacked.view(heads, -1, stacked.shape[-1]).transpose(0, 1)
