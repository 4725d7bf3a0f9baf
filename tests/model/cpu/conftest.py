from functools import cache
from pathlib import Path

import pytest
import torch

from tests.waiting import unavailable
from tidemill.model.cpu import build, kernels

# With vectors of 16 lanes, which gcc makes of narrower ones.
_WIDE = ["-mfma", "-mavx2", "-O1", "-DLANES=16"]
_EMULATED = {
    torch.float32: _WIDE,
    torch.bfloat16: [*_WIDE, "-DBFLOAT16", "-D__AVX512BF16__", "-D__AMX_BF16__", f"-I{Path(__file__).parent}/emulated"],
}


@cache
def _emulated(dtype):
    return build.Build(build.compile_and_load(_EMULATED[dtype]))


@pytest.fixture(scope="module")
def compiled():
    if reason := build.build(torch.float32).failure:
        unavailable(f"the kernels are not in use, because {reason}")


@pytest.fixture(scope="module", params=["here", pytest.param("emulated", marks=pytest.mark.slow)])
def instructions(compiled, request):
    """The kernels for this processor, and those for AVX-512 and AMX. Three threads share their work unevenly."""
    threads = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "emulated":
            patch.setattr(kernels, "build", _emulated)
            torch.set_num_threads(3)
        yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module", params=["float32", "bfloat16"])
def dtype(instructions, request):
    return getattr(torch, request.param)
