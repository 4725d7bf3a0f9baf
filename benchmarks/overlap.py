"""Samples trained a second, synchronous and not, when episodes wait on a tool whose delay has a long tail.

    python benchmarks/overlap.py [--cases async ...] [--steps 16] [--runs 3] [--json]

The quickstart's model and tasks, 4 tasks x 4 rollouts a step. An episode is a completion, a wait for the tool, and a
second completion. The peer is Tidemill's own synchronous mode. Each run has another seed, and with it other waits,
which are the same for every side. Rewards are random, so that no group is skipped. Every step is timed, from the first.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from parts.harness import BENCHMARKS, Figures, new_parser, read_lines, show, train

TASKS, GROUP_SIZE = 4, 4
CASES = {
    "async": ["train.max_staleness=8"],
    "async_4": ["train.max_staleness=4"],
    "ready_4": ["train.max_staleness=4", "train.take_ready=true"],
}


def measure(mode: list[str], steps: int, seed: int) -> Figures:
    settings = [f"workflow.name={BENCHMARKS}/parts/overlap/slow_tool.py:SlowTool", "data.eval=", f"train.seed={seed}"]
    settings += [f"train.steps={steps}", f"train.tasks_per_step={TASKS}", f"rollout.group_size={GROUP_SIZE}", *mode]
    settings += ["rollout.max_new_tokens=6", "train.checkpoint_every=0", "train.learning_rate=0"]
    with tempfile.TemporaryDirectory() as folder:
        metrics = train(["quickstart"], Path(folder), settings)
        ledger = read_lines(Path(folder, "ledger.jsonl"))
    if [entry["outcome"] for entry in ledger] != ["trained"] * steps * TASKS:
        sys.exit("Not every task was trained on.")
    seconds = sum(line["time/step"] for line in metrics)
    return {
        "samples_per_s": round(len(ledger) * GROUP_SIZE / seconds, 2),
        "step_s": round(seconds / steps, 1),
        "model_s": round(sum(line["time/model"] for line in metrics) / steps, 1),
        "training_s": round(sum(line["time/train"] for line in metrics) / steps, 1),
        "last_step_s": round(metrics[-1]["time/step"], 1),
        "trained_tokens": sum(line["train/tokens"] for line in metrics),
        "mean_staleness": round(sum(line["train/staleness"] for line in metrics) / steps, 1),
        "partly_stale_groups": sum("stale_tokens" in entry for entry in ledger),
        "resampled_groups": sum("resampled" in entry for entry in ledger),
    }


def main() -> None:
    parser = new_parser(__doc__, cases=CASES, runs=3)
    parser.add_argument("--steps", type=int, default=16)
    arguments = parser.parse_args()
    rates: dict[str, list[float]] = {side: [] for side in ["sync", *arguments.cases]}
    for seed in range(arguments.runs):
        for side, measured in rates.items():
            measured.append((figures := measure(CASES.get(side, []), arguments.steps, seed))["samples_per_s"])
            show(f"{side}, seed {seed}", figures, "g")
    peer, results = statistics.median(rates["sync"]), {}
    for case in arguments.cases:
        results[case] = {"ours": (ours := statistics.median(rates[case])), "peer": peer, "ratio": round(ours / peer, 2)}
        print(f"{case}: {ours:g} samples a second, against {peer:g}: {ours / peer:.2f} times as many")
    if arguments.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
