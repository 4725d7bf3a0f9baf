"""The operations that a step needs, and the best speed that this machine shows.

The floor under a step is its matrix products with the weights at that speed. It leaves out attention, the optimiser and
everything elementwise, and that decoding waits for memory.
"""

import os
import time
from collections.abc import Callable, Iterable
from itertools import pairwise
from pathlib import Path

import torch

from tidemill.model.cpu import kernels, processor
from tidemill.model.cpu.self_check import why_no_kernels
from tidemill.model.language_model import blank_module

_SIZES = 1024, 2048
_TRIES = 12


def product_operations(model: Path, computed: float, sampled: float) -> float:
    """Of a forward pass in which `sampled` of the tokens get logits. The backward pass takes twice as many."""
    module = blank_module(model, torch.device("meta"))
    body = sum(layer.weight.numel() for layer in module.base_model.modules() if isinstance(layer, torch.nn.Linear))
    return 2 * (body * computed + module.get_output_embeddings().weight.numel() * sampled)


def attention_operations(model: Path, sequences: Iterable[list[int]]) -> float:
    """Of a forward pass that computes a common prefix once, and no masked score. The backward takes twice as many."""
    config, pairs = blank_module(model, torch.device("meta")).config, 0
    for before, sequence in pairwise([[], *sorted(sequences)]):
        common = len(os.path.commonprefix([before, sequence]))  # noqa: RUF071
        pairs += sum(range(common + 1, len(sequence) + 1))
    return 4 * config.num_hidden_layers * config.num_attention_heads * config.head_dim * pairs


def bf16_instructions() -> list[str]:
    """Which of AMX and AVX-512 BF16 this CPU has."""
    has = {"AMX": processor.has_amx(), "AVX-512 BF16": processor.has_avx512_bf16()}
    return [name for name in has if has[name]]


def peak_speed(dtype: str = "float32") -> float:
    """Operations a second in the quickest square product, by BLAS, oneDNN or our kernel.

    A CPU without instructions for bfloat16 can at best multiply it as float32.
    """
    speeds, kind = [], getattr(torch, dtype) if bf16_instructions() else torch.float32
    for size in _SIZES:
        square, result = torch.randn(size, size, dtype=kind), torch.empty(size, size, dtype=kind)
        speeds.append(2 * size**3 / _least_seconds(torch.mm, square, square, out=result))
        if torch.backends.mkldnn.is_available():
            packed = square.to_mkldnn()
            speeds.append(2 * size**3 / _least_seconds(torch.nn.functional.linear, packed, packed))
        if kind == torch.float32 and not why_no_kernels(kind):
            speeds.append(2 * size**3 / _least_seconds(kernels.product, square, square, result))
    return max(speeds)


def _least_seconds(call: Callable[..., object], *arguments: object, **options: object) -> float:
    times = []
    for _ in range(_TRIES):
        started = time.perf_counter()
        call(*arguments, **options)
        times.append(time.perf_counter() - started)
    return min(times)
