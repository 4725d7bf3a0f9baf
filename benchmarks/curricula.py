"""Plain distillation beside both curricula on the built-in environment, with a teacher that is first trained on it.

    python benchmarks/curricula.py [--teacher FOLDER] [--seeds 0 1 2] [--steps 9] [--set KEY=VALUE] [--json]

Teacher and student both start as the `environment` recipe's model, and the teacher learns the expert's actions. No
reward reaches the student. It reports held-out success and the tokens that were trained, and times nothing.
"""

import json
import tempfile
from pathlib import Path

from parts.harness import Figures, new_parser, show, train

from tidemill import recipes

COMMON = ["train.eval_every=0", "train.checkpoint_every=0"]
TEACHING = ["train.algorithm=sft", "train.steps=20", "train.tasks_per_step=8", "train.learning_rate=5e-5"]
LEARNING = ["train.algorithm=distill", "train.tasks_per_step=8", "rollout.group_size=1", "workflow.stage_steps=2"]


def train_and_evaluate(folder: Path, settings: list[str]) -> Figures:
    metrics = train(["train", recipes.folder("environment")], folder, [*COMMON, *settings])
    figures = {"before": metrics[0]["eval/reward"], "after": metrics[-1]["eval/reward"]}
    figures |= {"kl_after": metrics[-1]["eval/kl"]} if "eval/kl" in metrics[-1] else {}
    return figures | {"trained_tokens": sum(line.get("train/tokens", 0) for line in metrics)}


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--teacher", type=Path, help="a run's folder, to keep the teacher in or take it from")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=9)
    parser.add_argument("--set", action="append", default=[], help="for every run, such as model.threads=1")
    arguments, results = parser.parse_args(), {}

    def measure(case: str, folder: Path, settings: list[str]) -> None:
        results[case] = figures = train_and_evaluate(folder, settings + arguments.set)
        show(case, figures, ".3g")

    with tempfile.TemporaryDirectory() as scratch:
        measure("teacher", teacher := (arguments.teacher or Path(scratch)).absolute(), TEACHING)
        for seed in arguments.seeds:
            for curriculum in ("none", "forward", "backward"):
                settings = [f"teacher.name={teacher / 'model'}", f"workflow.curriculum={curriculum}"]
                settings += [*LEARNING, f"train.seed={seed}", f"train.steps={arguments.steps}"]
                with tempfile.TemporaryDirectory() as folder:
                    measure(f"{curriculum}, seed {seed}", Path(folder), settings)
    if arguments.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
