"""The quickstart as a user runs it, for several seeds: accuracy, time and memory. Linux only.

    python benchmarks/quickstart.py [--seeds 0 1 2] [--json]

Download the model first, by running the quickstart once. Memory is the peak of the summed proportional set size of
every process of the run, so that shared libraries count once.
"""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from pathlib import Path

import psutil
from parts.harness import TIDEMILL, Figures, new_parser, read_lines, show


def memory_of(root: psutil.Process) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


def note_first_step(output: Iterable[str], began: list[float]) -> None:
    for line in output:
        if re.match(r"step +0/", line):  # the evaluation before the first step has ended
            began.append(time.monotonic())
        print(line, end="", file=sys.stderr)


def measure(seed: int) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        command = [*TIDEMILL, "quickstart", "--out", folder, "--set", f"train.seed={seed}"]
        started, peak, began = time.monotonic(), 0, []
        process = psutil.Popen(command, stdout=subprocess.PIPE, text=True)
        threading.Thread(target=note_first_step, args=(process.stdout, began), daemon=True).start()
        while True:
            peak = max(peak, memory_of(process))
            with contextlib.suppress(psutil.TimeoutExpired):
                if status := process.wait(timeout=4):  # seldom: reading page tables takes a core from the run
                    raise subprocess.CalledProcessError(status, command)
                break
        seconds = time.monotonic() - started
        metrics = read_lines(Path(folder, "metrics.jsonl"))
    return {
        "before": metrics[0]["eval/reward"],
        "after": metrics[-1]["eval/reward"],
        "seconds": round(seconds),
        "seconds_to_first_step": round(began[0] - started, 1),
        "seconds_in_first_evaluation": round(metrics[0]["time/eval"], 1),
        "seconds_in_steps": round(sum(line.get("time/step", 0) for line in metrics)),
        "seconds_in_evaluation": round(sum(line.get("time/eval", 0) for line in metrics)),
        "peak_gb": round(peak / 1e9, 2),
    }


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    results = {}
    for seed in arguments.seeds:
        results[f"seed {seed}"] = figures = measure(seed)
        show(f"seed {seed}", figures, "g")
    if arguments.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
