"""What a model's process makes of its settings, as glibc and torch's OpenMP report it."""

import ctypes
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
import ray
import torch

from tidemill.cluster.runtime.private import private_ray
from tidemill.model.config import ModelConfig
from tidemill.serving.actors.shell import start_model

OPENMP = next(Path(torch.__file__).parent.glob("lib/libgomp*"), None)
pytestmark = pytest.mark.skipif(not OPENMP or platform.libc_ver()[0] != "glibc", reason="needs glibc and GNU OpenMP")


@pytest.fixture(scope="module")
def fresh_workers(no_ray):
    with private_ray():
        yield


def probe_class():
    """Local, so that it goes by value, and its process imports nothing of this module's."""

    class Probe:
        async def keeps_freed_memory(self):
            def resident():
                return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

            block = ctypes.create_string_buffer(b"x" * 2**26)
            before = resident()
            del block
            return before - resident() < 2**25

        async def openmp(self, library):
            command = [sys.executable, "-S", "-c", f"import ctypes; ctypes.CDLL({library!r})"]
            shown = subprocess.run(command, env=os.environ | {"OMP_DISPLAY_ENV": "verbose"}, capture_output=True)
            return dict(re.findall(r"(\w+) = '(\w+)'", shown.stderr.decode()))

    return Probe


@pytest.mark.parametrize(
    ("own", "keeps_memory", "spins"),
    [
        ({}, True, "2000"),
        ({"GLIBC_TUNABLES": "", "GOMP_SPINCOUNT": "5"}, False, "5"),
        ({"OMP_WAIT_POLICY": "passive"}, True, "0"),
    ],
)
def test_a_model_on_the_cpu_keeps_its_memory_and_spins_briefly_unless_the_user_says_otherwise(
    fresh_workers, monkeypatch, own, keeps_memory, spins
):
    for name in ("GLIBC_TUNABLES", "GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    for name, value in own.items():
        monkeypatch.setenv(name, value)
    actor = start_model(probe_class(), ModelConfig(name="any", device="cpu", threads=3), 0, None)
    kept, openmp = ray.get([actor.keeps_freed_memory.remote(), actor.openmp.remote(str(OPENMP))])
    assert (kept, openmp["GOMP_SPINCOUNT"], openmp["OMP_NUM_THREADS"]) == (keeps_memory, spins, "3")
