"""Resolving `model.device` and `model.dtype` on this machine."""

import os

import torch

from tidemill.core.errors import DeviceError


def choose_device(name: str) -> torch.device:
    available = {"cpu": True, "cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if name == "auto":
        return torch.device("cuda" if available["cuda"] else "cpu")
    if not available[name]:
        raise DeviceError(f'model.device: torch finds no {name} device here. Set model.device = "cpu".')
    return torch.device(name)


def use_expandable_segments() -> None:
    """Before CUDA is first used. Tensors of ever new lengths would otherwise leave much of its memory in fragments."""
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto" and device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.bfloat16 if name == "bfloat16" else torch.float32
