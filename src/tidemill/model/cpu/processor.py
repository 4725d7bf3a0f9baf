"""What this machine's processor offers the kernels."""

import ctypes
from functools import cache
from pathlib import Path

import torch

# Linux's arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA). Without it, a process's first AMX instruction faults.
_REQUEST_AMX = 158, 0x1023, 18


def vector_instructions() -> str:
    """As torch names them, such as `AVX2`. The variable ATEN_CPU_CAPABILITY can lower that."""
    return torch.backends.cpu.get_cpu_capability()


def is_intel() -> bool:
    return "GenuineIntel" in _features()


def has_avx512_bf16() -> bool:
    return vector_instructions() == "AVX512" and "avx512_bf16" in _features()


def has_amx() -> bool:
    return has_avx512_bf16() and "amx_bf16" in _features() and ctypes.CDLL(None).syscall(*_REQUEST_AMX) == 0


@cache
def _features() -> set[str]:
    description = Path("/proc/cpuinfo")
    return set(description.read_text().split()) if description.exists() else set()
