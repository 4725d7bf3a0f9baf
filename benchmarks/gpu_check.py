"""For whoever has a GPU: `make gpu-check`. It downloads nothing, and prints a report to paste.

It runs the GPU tests, compares the memory estimate with real peaks of the cases that this GPU has room for, and times a
step. Nothing else may be using the GPU. It exits with 1 if a test fails or an estimate is off by more than 15%.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
TOLERANCE = 0.15
GB = 2**30
LAST_START_MINUTES = 7  # of a case, so that the whole stays under ten


class Report:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.has_failed = False
        self._started = time.perf_counter()

    @property
    def minutes(self) -> float:
        return (time.perf_counter() - self._started) / 60

    def run(self, what: str, *arguments: str) -> str | None:
        """The last line of what Python prints with these arguments, or None if it fails."""
        print(f"{what} ...", flush=True)
        done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
        if done.returncode:
            self.has_failed = True
            print(done.stdout, done.stderr, flush=True)
            last = (done.stdout if "pytest" in arguments else done.stderr).strip().splitlines()[-1:]
            self.lines += [f"FAILED: {what}: {''.join(last):.300}"]
        return None if done.returncode else done.stdout.strip().splitlines()[-1]


def memory_table(report: Report, cases: list[str]) -> Iterator[str]:
    yield "| A rank's peak, in GB | Tokens | GPU | Estimate | Host | Estimate | Loading | Step |"
    yield "|---|---|---|---|---|---|---|---|"
    for case in cases:
        if report.minutes > LAST_START_MINUTES:
            yield f"| {case} | left out, for time |"
            continue
        if not (line := report.run(f"Memory of {case}", "-m", "tests.run.memory.real_peak", case)):
            continue
        print(line, flush=True)
        found = json.loads(line)
        sizes = [
            f"{found[key] / GB:.1f}" if key in found else "too much"
            for key in ("gpu", "gpu_estimate", "host", "host_estimate")
        ]
        times = [f"{found[key]:.0f} s" if key in found else "" for key in ("load_s", "step_s")]
        yield f"| {' | '.join([case, format(found['tokens'], ','), *sizes, *times])} |"
        if "gpu" in found and abs(found["gpu_estimate"] / found["gpu"] - 1) > TOLERANCE:
            report.has_failed = True
            report.lines += [f"FAILED: the estimate of {case} is off by more than {TOLERANCE:.0%}"]


def main() -> None:
    sys.path.insert(0, str(ROOT))
    import torch

    from tests.run.memory.real_peak import CASES

    if not torch.cuda.is_available():
        sys.exit(f"No result: torch {version('torch')} finds no GPU.")
    report, gpu = Report(), torch.cuda.get_device_properties(0)
    machine = f"{torch.cuda.device_count()} x {gpu.name} of {gpu.total_memory / GB:.0f} GB, {os.cpu_count()} cores"
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "peft"))
    report.lines += [f"{machine}, {psutil.virtual_memory().total / GB:.0f} GB on the host; {libraries}"]

    workers = str(max(1, min(6, (os.cpu_count() or 1) // 2)))
    if summary := report.run("The GPU tests", "-m", "pytest", "-q", "--tb=short", "-m", "gpu", "-n", workers):
        report.lines += [f"GPU tests: {summary}"]
    if line := report.run("A step", "benchmarks/gpu_step.py", "--runs=1", "--steps=1", "--cuda-graphs", "--json"):
        for case, each in json.loads(line).items():
            report.lines += [f"A step, {case}: {each['ours']:.2f} s, and {each['peer']:.2f} s in a plain loop"]
    table = list(memory_table(report, list(CASES)))
    print("\n".join(["", *report.lines, "", *table, "", f"This took {report.minutes:.1f} minutes."]))
    sys.exit(report.has_failed)


if __name__ == "__main__":
    main()
