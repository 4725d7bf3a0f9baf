"""Compiling the kernels in `csrc` for this processor when first needed. It takes seconds, and leaves no file."""

import ctypes
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tidemill.core.errors import first_line
from tidemill.model.cpu import processor

_GCC = ["gcc", "-O2", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-fPIC"]
_VECTORS = {"AVX2": ["-mfma", "-mavx2"], "AVX512": ["-mfma", "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq"]}
_COMPILE_S = 60


class Build(NamedTuple):
    library: Any = None
    failure: str | None = None
    """Why there is none, as a clause."""


@cache
def build(dtype: torch.dtype) -> Build:
    """The kernels for tensors of float32, or of bfloat16."""
    if sys.platform != "linux":
        return Build(failure="they need Linux")
    if processor.vector_instructions() not in _VECTORS:
        return Build(failure="torch finds neither AVX2 nor AVX-512 on this processor")
    if shutil.which(_GCC[0]) is None:
        return Build(failure="there is no gcc on the PATH to compile them")
    try:
        return Build(compile_and_load(_flags(dtype)))
    except subprocess.TimeoutExpired:
        return Build(failure=f"gcc has not compiled them within {_COMPILE_S} s")
    except subprocess.CalledProcessError as error:
        lines = error.stderr.decode(errors="replace").splitlines() or [f"exit status {error.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[0])
        return Build(failure=f"gcc can't compile them ({cause})")
    except OSError as error:  # such as a temporary folder that is full, or mounted noexec
        return Build(failure=f"they can't be built or loaded ({first_line(error)})")


def compile_and_load(flags: list[str]) -> ctypes.CDLL:
    def gcc(*arguments: str | Path) -> None:
        subprocess.run([*_GCC, *flags, *arguments], cwd=folder, check=True, capture_output=True, timeout=_COMPILE_S)

    sources = sorted(Path(__file__).parent.glob("csrc/*.c"))
    # NFS can't remove a library while it is loaded.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, ThreadPoolExecutor() as pool:
        list(pool.map(gcc, ["-c"] * len(sources), sources))
        gcc("-shared", *(f"{each.stem}.o" for each in sources), "-o", "kernels.so", "-lm")
        return ctypes.CDLL(f"{folder}/kernels.so")  # it finds torch's OpenMP loaded, and so shares its threads


def _flags(dtype: torch.dtype) -> list[str]:
    flags = _VECTORS[processor.vector_instructions()]
    if dtype == torch.float32:
        return flags
    pairs = _if_known(["-mavx512bf16"]) if processor.has_avx512_bf16() else []
    tiles = _if_known(["-mamx-tile", "-mamx-bf16"]) if processor.has_amx() else []
    return [*flags, "-DBFLOAT16", *pairs, *tiles]


def _if_known(flags: list[str]) -> list[str]:
    """The kernels do without instructions that are newer than gcc: AVX-512 BF16 came with gcc 10, and AMX with 11."""
    command = [_GCC[0], *flags, "-E", "-"]
    return [] if subprocess.run(command, input=b"", capture_output=True, timeout=_COMPILE_S).returncode else flags
