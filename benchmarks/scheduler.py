"""The scheduler beside Trinity-RFT's, with four runners and a dummy model, and bare Ray calls as the limit.

    make bench-env
    .venv/bin/python benchmarks/scheduler.py [--cases noop latency waiting recovery] [--runs 3] [--json]

    noop      async tasks that do nothing, a second
    latency   milliseconds for one such task, there and back
    waiting   seconds for 64 tasks x 8 repeats that each await 0.2 s
    recovery  seconds for which a hung workflow holds the caller past a deadline

Each run is a fresh process on a fresh Ray. The sides alternate, and a figure is the median over the runs. Trinity is
run in each `concurrent_mode`, and its best counts, case by case. Every task's result is checked, outside the timing.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).absolute().parent
PEER_PYTHON = HERE.parent / ".venv-bench/bin/python"
UNITS = {"noop": "tasks/s", "latency": "ms", "waiting": "s", "recovery": "s"}
MODES = ["sequential", "asynchronous", "multi-threading"]

# Trinity imports names from these modules of vLLM, and uses none of them with a dummy model.
VLLM_MODULES = ["__init__", "config", "inputs", "entrypoints/__init__", "entrypoints/chat_utils"]
STAND_IN = """
def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return object
"""


def run(side: str, cases: list[str], mode: str = "") -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        python, environment = sys.executable, dict(os.environ)
        if side == "trinity":
            for module in VLLM_MODULES:
                (path := Path(folder, "vllm", f"{module}.py")).parent.mkdir(exist_ok=True)
                path.write_text(STAND_IN)
            python = str(PEER_PYTHON)
            environment |= {"PYTHONPATH": folder, "TRINITY_LOG_LEVEL": "CRITICAL", "CONCURRENT_MODE": mode}
        command = [python, HERE / f"scheduler_{side}.py", *cases]
        finished = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(f"No result: {side} failed:\n{finished.stderr[-3000:]}")
    figures = json.loads(finished.stdout.splitlines()[-1])
    print(
        f"{side} {mode}".strip() + ":", ", ".join(f"{name} {value:.4g}" for name, value in figures.items()), flush=True
    )
    return figures


def medians(runs: list[dict[str, float]]) -> dict[str, float]:
    return {name: statistics.median(each[name] for each in runs) for name in runs[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=UNITS, default=list(UNITS))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES, help="Trinity's concurrent_mode")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--json", action="store_true", help="end with the figures as one JSON object")
    arguments = parser.parse_args()
    if not PEER_PYTHON.exists():
        sys.exit("No result: run `make bench-env` first")

    sides = [("tidemill", ""), *(("trinity", mode) for mode in arguments.modes), ("ray", "")]
    rounds = [[run(side, arguments.cases, mode) for side, mode in sides] for _ in range(arguments.runs)]
    ours, *peers, bare = (medians(list(runs)) for runs in zip(*rounds, strict=True))

    results = {}
    for case in arguments.cases:
        is_rate = case == "noop"
        peer = (max if is_rate else min)(each[case] for each in peers)
        ratio = ours[case] / peer if is_rate else peer / ours[case]
        limits = {f"bare_ray{name.removeprefix(case)}": value for name, value in bare.items() if name.startswith(case)}
        results[case] = {"ours": ours[case], "peer": peer, "ratio": ratio} | limits
        print(f"{case} ({UNITS[case]}):", ", ".join(f"{name} {value:.4g}" for name, value in results[case].items()))
    for name in sorted(ours.keys() - UNITS):
        print(f"Tidemill, {name}: {ours[name]:.4g}")
    if arguments.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
