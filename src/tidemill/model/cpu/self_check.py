"""Comparing the kernels with torch before their first use, since each machine compiles them for its own processor."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tidemill.model.attention.decoding import decode_attention
from tidemill.model.attention.layout import Layout, PathTable
from tidemill.model.attention.spans import Span
from tidemill.model.attention.tiled import tiled_attention
from tidemill.model.cpu import elementwise, kernels, recurrence
from tidemill.model.cpu.build import build
from tidemill.model.recurrent.rules import EPSILON, DeltaRule, Tokens
from tidemill.model.recurrent.segments import Segments

_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.03}
_ROWS, _WIDTH = 70, 64

Function = Callable[..., Tensor]


def why_no_kernels(dtype: torch.dtype) -> str | None:
    """Why they can't serve on this machine, as a clause, or None if they have just given the right results."""
    if failure := build(dtype).failure:
        return failure
    generator = torch.Generator().manual_seed(0)
    for name, ours, theirs, shapes, has_gradient in _cases(dtype):
        inputs = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
        found = _results(ours, inputs, has_gradient)
        expected = _results(theirs, [each.float() for each in inputs], has_gradient)
        if not all((a - b).norm() <= _TOLERANCE[dtype] * b.norm() for a, b in zip(found, expected, strict=True)):
            return f"their {name} gives a wrong result here"
    return None


def _cases(dtype: torch.dtype) -> Iterator[tuple[str, Function, Function, list[tuple[int, ...]], bool]]:
    matrix, queries, keys = (_ROWS, _WIDTH), (_ROWS, 6, _WIDTH), (_ROWS, 2, _WIDTH)
    for rows in (3, 40):
        yield "thin product", kernels.thin_product, F.linear, [(rows, _WIDTH), matrix], False
    if dtype == torch.float32:
        products = [lambda a, b, f=f: f(f(a, b.T).T, a) for f in (kernels.product, torch.mm)]
        yield "product", products[0], products[1], [matrix, matrix], False
        yield "convolution", partial(_convolved, True), partial(_convolved, False), [matrix, (_WIDTH, 4)], True
        yield "scan", partial(_scanned, True), partial(_scanned, False), [(11, 2, _WIDTH)] * 3 + [(11, 2)] * 2, True
    norm = partial(elementwise.rms_norm, epsilon=1e-6, offset=0)
    yield "norm", norm, lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6), [matrix, (_WIDTH,)], True
    yield "SwiGLU", elementwise.swiglu, lambda gate, up: F.silu(gate) * up, [matrix, matrix], True
    yield "softmax", partial(_softmax, dtype), partial(F.softmax, dim=-1), [(3, 1500)], False
    yield "attention", partial(_packed, True), partial(_packed, False), [queries, keys, keys], True
    yield "decoding", partial(_decoded, True), partial(_decoded, False), [(5, *queries[1:]), keys, keys], False


def _results(function: Function, inputs: list[Tensor], has_gradient: bool) -> list[Tensor]:
    with torch.inference_mode(False), torch.set_grad_enabled(has_gradient):
        output = function(*(leaves := [each.clone().requires_grad_(has_gradient) for each in inputs]))
        return [output, *(torch.autograd.grad(output, leaves, inputs[0].flip(0)) if has_gradient else ())]


def _softmax(dtype: torch.dtype, logits: Tensor) -> Tensor:
    totals = kernels.exponentiate(weights := logits.float(), dtype)[1]
    return weights / totals[:, None]


def _packed(uses_kernel: bool, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    layout = Layout([Span(np.arange(_ROWS), _ROWS)], query.device, uses_kernel)
    return tiled_attention(layout, query, keys, values, None, 0.1, None, None)


def _decoded(uses_kernel: bool, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    table, columns = torch.arange(_ROWS).expand(len(query), -1), _ROWS - 1 - torch.arange(len(query))[:, None]
    return decode_attention(PathTable(table, columns, _ROWS, uses_kernel), query, keys, values, None, 0.1, None, None)


def _convolved(uses_kernel: bool, inputs: Tensor, weight: Tensor) -> Tensor:
    if uses_kernel:
        return recurrence.convolve(_one_segment(inputs), None, inputs, weight, None, has_silu=True)
    return F.silu(F.conv1d(F.pad(inputs.T, (weight.shape[1] - 1, 0)), weight[:, None], groups=len(weight))).T


def _scanned(uses_kernel: bool, query: Tensor, key: Tensor, value: Tensor, rate: Tensor, decay: Tensor) -> Tensor:
    tokens = Tokens(query, key, value, rate.sigmoid(), F.logsigmoid(decay))
    if uses_kernel:
        return recurrence.scan(_one_segment(query), None, tokens, epsilon=EPSILON)
    batch, state = Tokens(*(each[None] for each in tokens)), torch.zeros(1, *tokens.state_shape)
    return DeltaRule(F.linear, is_fused=False).run_in_steps(batch, state)[0][0]


def _one_segment(rows: Tensor) -> Segments:
    return Segments([Span(np.arange(len(rows)), len(rows))], rows.device)
