"""Plain distillation beside both curricula on long episodes, with equal tokens trained.

    python benchmarks/curricula.py [--cases none ...] [--teacher FOLDER] [--tokens 1000] [--set KEY=VALUE] [--json]

The task is the `environment` recipe's, with trails of 15 notes. Teacher and student both start as its model, and the
teacher learns the expert's actions. No reward reaches the student. It reports held-out success, and times nothing.
"""

import json
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from parts.harness import MODEL, Figures, new_parser, show

import tidemill
from tidemill import recipes
from tidemill.workflows.builtin.treasure import Treasure

RECIPE = recipes.folder("environment") / "config.toml"
NOTES, MOVES = 15, 18
COMMON = [f"workflow.args={{notes={NOTES}, moves={MOVES}}}", f"workflow.max_turns={MOVES}", "train.checkpoint_every=0"]
TEACHING = ["train.algorithm=sft", "train.steps=20", "train.learning_rate=5e-5"]
# With a stage for each step, both curricula have come near to whole episodes when the tokens are spent.
LEARNING = ["train.algorithm=distill", "rollout.group_size=1", "workflow.stage_steps=1", "train.steps=1000"]
CASES = {
    "none": [],
    "forward": ["workflow.curriculum=forward"],
    "backward": ["workflow.curriculum=backward"],
    "none_halved": ["train.tasks_per_step=2"],  # so that it takes about as many steps as the curricula
}
SEEDS_OF_TRAILS = {"teacher": range(1000, 1080), "student": range(2000, 2400), "held_out": range(3000, 3064)}


def write_trails(path: Path, seeds: range) -> None:
    with path.open("w") as file:
        for seed in seeds:
            hunt, actions = Treasure(NOTES, MOVES), []
            hunt.reset({"seed": seed})
            for _ in range(NOTES):
                actions.append(hunt.expert())
                hunt.step(actions[-1])
            print(json.dumps({"seed": seed, "expert": actions}), file=file)


def train(trails: Path, out: Path, settings: list[str], tokens: float) -> tuple[Path, Figures]:
    """It stops at the step that is nearest to that many trained tokens."""
    spent: list[int] = []

    def has_spent(line: dict[str, Any]) -> bool:
        spent.append(line["train/tokens"])
        return sum(spent) + spent[-1] / 2 >= tokens

    with redirect_stdout(sys.stderr):
        overrides = [*settings, f"data.train={trails}", "data.eval="]
        run = tidemill.train(RECIPE, out=out, overrides=overrides, callback=has_spent)
    totals = {name: sum(line[f"train/{name}"] for line in run.metrics) for name in ("tokens", "computed_tokens")}
    return run.model, totals | {"steps": len(run.metrics)}


def evaluate(model: Path | str, trails: Path, settings: list[str]) -> Figures:
    evaluation = tidemill.evaluate(model, config=RECIPE, overrides=[*settings, f"data.eval={trails}"])
    episodes = [task["rollouts"][0] for task in evaluation.tasks]
    found, turns = (sum(map(count, episodes)) for count in (_notes_found, lambda episode: len(episode["turns"])))
    success, low, high = (evaluation.metrics["accuracy"][name] for name in ("value", "low", "high"))
    return {"success": success, "low": low, "high": high, "right_moves": found / turns}


def _notes_found(episode: dict[str, Any]) -> float:
    return episode["reward_parts"]["progress"] * NOTES


def main() -> None:
    parser = new_parser(__doc__, cases=CASES)
    parser.add_argument("--teacher", type=Path, help="a run's folder, to keep the teacher in or take it from")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--tokens", type=int, default=1000, help="that each student is trained on")
    parser.add_argument("--set", action="append", default=[], help="for every run, such as model.threads=1")
    arguments, results = parser.parse_args(), {}
    common = [*COMMON, *arguments.set]

    with tempfile.TemporaryDirectory() as scratch:
        trails = {name: Path(scratch, f"{name}.jsonl") for name in SEEDS_OF_TRAILS}
        for name, seeds in SEEDS_OF_TRAILS.items():
            write_trails(trails[name], seeds)

        def report(label: str, model: Path | str, spent: Figures) -> None:
            results[label] = evaluate(model, trails["held_out"], common) | spent
            show(label, results[label], "g")

        folder = (arguments.teacher or Path(scratch, "teacher")).absolute()
        if not (teacher := folder / "model").exists():
            report("untrained", MODEL, {})
            report("teacher", *train(trails["teacher"], folder, [*common, *TEACHING], float("inf")))
        for seed in arguments.seeds:
            for case in arguments.cases:
                settings = [*common, *LEARNING, *CASES[case], f"teacher.name={teacher}", f"train.seed={seed}"]
                with tempfile.TemporaryDirectory() as out:
                    report(f"{case}, seed {seed}", *train(trails["student"], Path(out), settings, arguments.tokens))
    if arguments.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
