"""The quickstart with each method, and a control whose rewards are shuffled within each group.

    .venv/bin/python benchmarks/methods.py [--cases grpo lora ...] [--seeds 0 1] [--set KEY=VALUE] [--json]

It reports held-out accuracy before and after, and times nothing. Each case changes only the keys that are listed here.
"""

import json
import tempfile
from pathlib import Path

from parts.harness import BENCHMARKS, Figures, new_parser, train

CASES = {
    "grpo": [],
    "dr_grpo": ["train.algorithm=dr_grpo"],
    "rloo": ["train.algorithm=rloo"],
    "dapo": ["train.algorithm=dapo"],
    "gspo": ["train.algorithm=gspo", "train.mini_batches=2"],
    "kl": ["train.kl_coefficient=0.04"],
    "updates": ["train.mini_batches=2", "train.epochs=2"],
    "lora": ["model.lora.rank=16", "train.learning_rate=3e-4"],
    "sft": ["train.algorithm=sft"],
    "shuffled": [f"train.advantage={BENCHMARKS}/parts/methods/shuffled.py:shuffled"],
}


def measure(settings: list[str]) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        metrics = train(["quickstart"], Path(folder), ["train.eval_every=0", "train.checkpoint_every=0", *settings])
    return {"before": metrics[0]["eval/reward"], "after": metrics[-1]["eval/reward"]}


def main() -> None:
    parser = new_parser(__doc__, cases=CASES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--set", action="append", default=[], help="for every case, such as model.threads=1")
    arguments = parser.parse_args()
    results = {}
    for seed in arguments.seeds:
        for case in arguments.cases:
            results[f"{case}, seed {seed}"] = figures = measure([*CASES[case], f"train.seed={seed}", *arguments.set])
            print(f"{case}, seed {seed}: {figures['before']:.1%} before, {figures['after']:.1%} after", flush=True)
    if arguments.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
