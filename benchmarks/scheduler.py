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

import json
import tempfile
from pathlib import Path

from parts.harness import Figures, comparison, medians, new_parser, require_peers, run_part, show

UNITS = {"noop": "tasks/s", "latency": "ms", "waiting": "s", "recovery": "s"}
PARTS = {"tidemill": "ours", "trinity": "peer", "ray": "limits"}
MODES = ["sequential", "asynchronous", "multi-threading"]

# Trinity imports names from these modules of vLLM, and uses none of them with a dummy model.
VLLM_MODULES = ["__init__", "config", "inputs", "entrypoints/__init__", "entrypoints/chat_utils"]
STUB = """
def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return object
"""


def run(side: str, cases: list[str], mode: str = "") -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        environment = {}
        if side == "trinity":
            for module in VLLM_MODULES:
                (path := Path(folder, "vllm", f"{module}.py")).parent.mkdir(exist_ok=True)
                path.write_text(STUB)
            environment = {"PYTHONPATH": folder, "TRINITY_LOG_LEVEL": "CRITICAL", "CONCURRENT_MODE": mode}
        figures = run_part(f"parts.scheduler.{PARTS[side]}", *cases, is_peer=bool(mode), env=environment, cwd=folder)
    show(f"{side} {mode}".strip(), figures)
    return figures


def main() -> None:
    parser = new_parser(__doc__, cases=UNITS, runs=3)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES, help="Trinity's concurrent_mode")
    arguments = parser.parse_args()
    require_peers()

    sides = [("tidemill", ""), *(("trinity", mode) for mode in arguments.modes), ("ray", "")]
    rounds = [[run(side, arguments.cases, mode) for side, mode in sides] for _ in range(arguments.runs)]
    ours, *peers, bare = map(medians, zip(*rounds, strict=True))

    results = {}
    for case in arguments.cases:
        limits = {f"bare_ray{name.removeprefix(case)}": value for name, value in bare.items() if name.startswith(case)}
        results[case] = comparison(ours[case], *(each[case] for each in peers), is_rate=case == "noop") | limits
        show(f"{case} ({UNITS[case]})", results[case])
    for name in sorted(ours.keys() - UNITS):
        print(f"Tidemill, {name}: {ours[name]:.4g}")
    if arguments.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
