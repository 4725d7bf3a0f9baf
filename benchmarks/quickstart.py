"""The quickstart as a user runs it, for several seeds: accuracy, time and memory. Linux only.

    python benchmarks/quickstart.py [--seeds 0 1 2] [--set KEY=VALUE] [--json]

Download the model first, by running the quickstart once. Memory is that of every process of the run, with shared
pages counted once, and that of the model's process alone.
"""

import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from parts.harness import TIDEMILL, Figures, new_parser, read_lines, require, show
from parts.peak_memory import PeakMemory


def note_first_step(output: Iterable[str], began: list[float]) -> None:
    for line in output:
        if re.match(r"step +0/", line):  # the evaluation before the first step has ended
            began.append(time.monotonic())
        print(line, end="", file=sys.stderr)


def measure(seed: int, settings: list[str]) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        command = [
            *TIDEMILL,
            "quickstart",
            "--out",
            folder,
            *(f"--set={each}" for each in [f"train.seed={seed}", *settings]),
        ]
        started, began = time.monotonic(), []
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process, PeakMemory(process.pid) as memory:
            threading.Thread(target=note_first_step, args=(process.stdout, began), daemon=True).start()
            require(process.wait() == 0, "the quickstart failed")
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
    } | {name: round(size, 2) for name, size in memory.figures.items()}


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", action="append", default=[], help="for the runs, such as train.max_staleness=1")
    arguments = parser.parse_args()
    results = {}
    for seed in arguments.seeds:
        results[f"seed {seed}"] = figures = measure(seed, arguments.set)
        show(f"seed {seed}", figures, "g")
    if arguments.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
