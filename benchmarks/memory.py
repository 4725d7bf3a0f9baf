"""The memory estimate beside traces of large models' steps, and beside whole runs of a small one. It needs no GPU.

python benchmarks/memory.py
"""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.run.memory import large, resident, trace

GB = 2**30


def main() -> None:
    for case, (name, tokens, settings) in large.TARGETS.items():
        with tempfile.TemporaryDirectory() as folder:
            traced, estimated = trace.trace_and_estimate(large.save(Path(folder), name), tokens, settings)
        print(f"{case}, {tokens:,} tokens: traced {traced / GB:.1f} GB, estimated {estimated / GB:.1f} GB", flush=True)
    for case, arguments in resident.CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            measured, estimates = resident.measured_and_estimated(Path(folder), *arguments)
        for process, peak in measured.items():
            print(f"{case}, {process}: measured {peak / GB:.2f} GB, estimated {estimates[process] / GB:.2f} GB")


if __name__ == "__main__":
    main()
