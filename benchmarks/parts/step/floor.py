"""The floor under a step: its matrix products with the weights, at the best float32 speed that this machine shows.

It leaves out attention, the optimiser and everything elementwise, and that decoding waits for memory.
"""

import time
from collections.abc import Callable
from pathlib import Path

import torch

from tidemill.model.language_model import blank_module

_SIZES = 1024, 2048
_TRIES = 12


def operations(model: Path, through_engine: float, through_trainer: float, sampled: float) -> float:
    """For that many tokens. A weight costs two operations a token forward, and four more backward."""
    module = blank_module(model, torch.device("meta"))
    body = sum(layer.weight.numel() for layer in module.base_model.modules() if isinstance(layer, torch.nn.Linear))
    head = module.get_output_embeddings().weight.numel()
    return body * (2 * through_engine + 6 * through_trainer) + head * (2 + 6) * sampled


def peak_speed() -> float:
    """Operations a second in the quickest square product, by BLAS or by oneDNN."""
    speeds = []
    for size in _SIZES:
        square, result = torch.randn(size, size), torch.empty(size, size)
        speeds.append(2 * size**3 / _least_seconds(torch.mm, square, square, out=result))
        if torch.backends.mkldnn.is_available():
            packed = square.to_mkldnn()
            speeds.append(2 * size**3 / _least_seconds(torch.nn.functional.linear, packed, packed))
    return max(speeds)


def _least_seconds(call: Callable[..., object], *arguments: object, **options: object) -> float:
    times = []
    for _ in range(_TRIES):
        started = time.perf_counter()
        call(*arguments, **options)
        times.append(time.perf_counter() - started)
    return min(times)
