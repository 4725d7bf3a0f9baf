"""Stands in for a model, and reports its process's settings. It imports little, so that it starts quickly."""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path


class Settings:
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
