"""The kernels in this folder's C files, compiled when they are first needed. That takes a second and leaves no file.

They take float32 tensors on the CPU, and track no gradient. C checks nothing, so all shapes are checked here.
"""

import ctypes
import shutil
import subprocess
import sys
import tempfile
from ctypes import c_float, c_long, c_void_p
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tidemill.core.errors import first_line

_COMPILE = ["gcc", "-O2", "-fpeel-loops", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC"]
_INSTRUCTIONS = {"AVX2": ["-mfma", "-mavx2"], "AVX512": ["-mfma", "-mavx512f"]}
_COMPILE_S = 60
# How many pointers, sizes and floats each kernel takes, in that order. Its last argument is the number of threads.
_SIGNATURES = {
    "thin_product": (4, 3, 0),
    "path_attention": (6, 6, 2),
    "rms_norm": (3, 2, 1),
    "rms_norm_backward": (5, 3, 1),
}
_WIDEST_PANEL = 32
_NORM_PARTS = 16


def unavailable_reason() -> str | None:
    """Why the kernels can't run on this machine, as a clause, or None if they can."""
    return _build().failure


def thin_product(input: Tensor, weight: Tensor) -> Tensor:
    """`input @ weight.T`."""
    (width, depth), (*leading, input_depth) = weight.shape, input.shape
    assert input_depth == depth
    input, weight, rows = _contiguous(input), _contiguous(weight), input.numel() // depth
    output, panels = input.new_empty((*leading, width)), input.new_empty((rows + _WIDEST_PANEL) * depth)
    addresses = output.data_ptr(), input.data_ptr(), weight.data_ptr(), panels.data_ptr()
    _build().library.thin_product(*addresses, rows, depth, width, torch.get_num_threads())
    return output


def path_attention(
    query: Tensor,  # [rows, heads, dim], as is the result
    keys: Tensor,  # [slots, kv_heads, dim]
    values: Tensor,
    table: Tensor,  # as in a `PathTable`; every entry must be an index into `keys`
    columns: Tensor,
    window: int | None,
    scale: float,
    cap: float | None,
) -> Tensor:
    (rows, heads, dim), (_, kv_heads, key_dim), (table_rows, width) = query.shape, keys.shape, table.shape
    assert key_dim == dim and values.shape == keys.shape and not heads % kv_heads
    assert columns.numel() == table_rows == rows
    tensors = [query.new_empty(query.shape), *map(_contiguous, (query, keys, values))]
    tensors += _contiguous(table, torch.int64), _contiguous(columns, torch.int64)
    sizes = rows, width, kv_heads, heads // kv_heads, dim, window or width
    _build().library.path_attention(*map(Tensor.data_ptr, tensors), *sizes, scale, cap or 0, torch.get_num_threads())
    return tensors[0]


def rms_norm(input: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    (width,), shape = weight.shape, input.shape
    assert shape[-1] == width
    tensors = input.new_empty(shape), _contiguous(input), _contiguous(weight)
    sizes = input.numel() // width, width
    _build().library.rms_norm(*map(Tensor.data_ptr, tensors), *sizes, epsilon, torch.get_num_threads())
    return tensors[0]


def rms_norm_backward(gradient: Tensor, input: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The gradients of the input and of the weight."""
    (width,), shape = weight.shape, input.shape
    assert shape[-1] == width and gradient.shape == shape
    tensors = input.new_empty(shape), input.new_zeros(_NORM_PARTS, width), *map(_contiguous, (gradient, input, weight))
    sizes = input.numel() // width, width, _NORM_PARTS
    _build().library.rms_norm_backward(*map(Tensor.data_ptr, tensors), *sizes, epsilon, torch.get_num_threads())
    return tensors[0], tensors[1].sum(0)


def _contiguous(tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    assert tensor.is_cpu and tensor.dtype is dtype
    return tensor.contiguous()


class _Build(NamedTuple):
    library: Any = None
    failure: str | None = None


@cache
def _build() -> _Build:
    instructions = _INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability())
    if sys.platform != "linux":
        return _Build(failure="they need Linux")
    if instructions is None:
        return _Build(failure="torch finds neither AVX2 nor AVX-512 on this processor")
    if shutil.which(_COMPILE[0]) is None:
        return _Build(failure="there is no gcc on the PATH to compile them")
    try:
        return _Build(_compile_and_load(instructions))
    except subprocess.TimeoutExpired:
        return _Build(failure=f"gcc has not compiled them within {_COMPILE_S} s")
    except subprocess.CalledProcessError as error:
        lines = error.stderr.decode(errors="replace").splitlines() or [f"exit status {error.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[0])
        return _Build(failure=f"gcc can't compile them ({cause})")
    except OSError as error:  # such as a temporary folder that is full, or mounted noexec
        return _Build(failure=f"they can't be built or loaded ({first_line(error)})")


def _compile_and_load(instructions: list[str]) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        sources, built = sorted(Path(__file__).parent.glob("*.c")), f"{folder}/kernels.so"
        command: list[Any] = [*_COMPILE, *instructions, *sources, "-o", built, "-lm"]
        subprocess.run(command, check=True, capture_output=True, timeout=_COMPILE_S)
        library = ctypes.CDLL(built)  # it finds torch's OpenMP loaded, and so shares its threads
    for name, (addresses, sizes, floats) in _SIGNATURES.items():
        kernel = getattr(library, name)
        kernel.argtypes = [c_void_p] * addresses + [c_long] * sizes + [c_float] * floats + [c_long]
        kernel.restype = None
    return library
