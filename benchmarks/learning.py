"""The `reasoning` recipe's held-out reward against steps and wall time, through Tidemill and through TRL.

    python benchmarks/learning.py [--cases tidemill trl ...] [--keep FOLDER] [--plot FILE] [--set KEY=VALUE] [--json]

`shuffled` is a control whose rewards are shuffled within each group. TRL is slow, so it gets only the first seed, and
fewer steps. It all takes about 75 minutes on two cores. To tune, add `--set data.eval=validation.jsonl`.
"""

import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from statistics import fmean, median

from parts.harness import BENCHMARKS, TIDEMILL, Figures, comparison, new_parser, read_lines, require, show
from parts.learning.analysis import Row, best_constant, by_dataset, cost_of_gain, gain
from parts.learning.plot import Curves, plot
from parts.learning.sides import Evaluation, run_ours, run_trl

from tidemill.run.config.file import load_config
from tidemill.run.evaluation.accuracy import Estimate, wilson

COMMON = ["train.eval_every=5", "train.checkpoint_every=0"]
CASES = {
    "tidemill": [],
    "trl": [],
    "shuffled": [f"train.advantage={BENCHMARKS}/parts/methods/shuffled.py:shuffled", "train.eval_every=20"],
}
TIMED = ("tidemill", "trl")
"""These have the machine to themselves. The others run two at a time, on a thread each."""
GAINS = (0.15, 0.2, 0.25)
"""Over the untrained model's reward. The first is the score of the plot."""


def curve_of(case: str, recipe: Path, settings: list[str], kept: Path) -> list[Evaluation]:
    if not kept.exists():
        curve = (run_trl if case == "trl" else run_ours)(recipe, settings)
        kept.write_text(json.dumps({"settings": settings, "curve": [*map(asdict, curve)]}))
    stored = json.loads(kept.read_text())
    require(stored["settings"] == settings, f"{kept} is of a run with other settings")
    return [Evaluation(**each) for each in stored["curve"]]


def show_interval(label: str, estimate: Estimate) -> None:
    print(f"  {label}: {estimate.value:.3f} ({estimate.low:.3f} to {estimate.high:.3f})", flush=True)


def describe(curve: Sequence[Evaluation], rows: Sequence[Row]) -> None:
    print("  by step:", ", ".join(f"{each.step}: {fmean(each.rewards):.3f}" for each in curve))
    show_interval("gain", gain(curve))
    for label, evaluation in (("before", curve[0]), ("after", curve[-1])):
        show_interval(label, wilson(fmean(evaluation.rewards), len(rows)))
        for name, estimate in by_dataset(evaluation, rows).items():
            show_interval(f"{label}, {name}", estimate)
    for unit in ("seconds", "rollouts"):
        show(f"  {unit} to a gain of", {str(each): cost_of_gain(curve, each, unit) for each in GAINS}, ".0f")


def comparisons(results: Mapping[str, Curves]) -> dict[str, Figures]:
    """Of the median seconds, for each gain that both sides reach."""
    found = {}
    for wanted in GAINS if results.keys() >= set(TIMED) else ():
        seconds = [median(cost_of_gain(curve, wanted, "seconds") for curve in results[case]) for case in TIMED]
        if math.inf not in seconds:
            found[f"seconds_to_gain_{wanted}"] = comparison(*seconds)
    return found


def main() -> None:
    parser = new_parser(__doc__, cases=CASES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--trl-steps", type=int, default=20)
    parser.add_argument("--keep", type=Path, help="a folder for the runs' answers. Runs that it has are not repeated")
    parser.add_argument("--plot", type=Path, default=Path("learning.png"))
    parser.add_argument("--set", action="append", default=[], help="for every run, such as train.steps=10")
    arguments = parser.parse_args()
    results: dict[str, list[list[Evaluation]]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([*TIDEMILL, "init", "reasoning", scratch], stdout=subprocess.DEVNULL, check=True)
        subprocess.run([sys.executable, f"{scratch}/make_problems.py", "validation"], check=True)
        recipe, keep = Path(scratch, "config.toml"), arguments.keep or Path(scratch)
        keep.mkdir(parents=True, exist_ok=True)
        rows = read_lines(load_config(recipe, arguments.set).data.eval)
        show_interval("the best constant answer", best_constant(rows))

        def measure(case: str, seed: int) -> list[Evaluation]:
            settings = [*COMMON, *CASES[case], *["model.threads=1"] * (case not in TIMED), *arguments.set]
            settings += [f"train.seed={seed}", *[f"train.steps={arguments.trl_steps}"] * (case == "trl")]
            return curve_of(case, recipe, settings, keep / f"{case}-{seed}.json")

        runs = [(case, seed) for case in arguments.cases for seed in arguments.seeds[: 1 if case == "trl" else None]]
        curves = {run: measure(*run) for run in runs if run[0] in TIMED}
        with ThreadPoolExecutor(2) as pool:
            untimed = {run: pool.submit(measure, *run) for run in runs if run not in curves}
            curves |= {run: future.result() for run, future in untimed.items()}

    for (case, seed), curve in curves.items():
        results.setdefault(case, []).append(curve)
        print(f"{case}, seed {seed}:")
        describe(curve, rows)
    first, *others = (fmean(curve[0].rewards) for curve in curves.values())
    require(all(abs(each - first) < 0.01 for each in others), "the runs don't start from the same reward")
    plot(results, first + GAINS[0], arguments.plot)
    for name, figures in (compared := comparisons(results)).items():
        show(name, figures)
    if arguments.json:
        print(json.dumps(compared))


if __name__ == "__main__":
    main()
