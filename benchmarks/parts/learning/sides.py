"""One run of each side of `learning.py`, in a fresh process. Each gives its evaluations, first to last."""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq
from parts.harness import KEEP_PAGES, TIDEMILL, read_lines, require, run_part

from tidemill.data.order import row_at
from tidemill.run.config.file import load_config

# The fastest found for TRL: docs/performance.md lists what was tried.
_PEER_BATCH_SIZE = 4
_PEER_SETTINGS = {
    "use_transformers_continuous_batching": True,
    "transformers_continuous_batching_config": {"num_blocks": 512, "block_size": 32, "max_batch_tokens": 256},
}


@dataclass(frozen=True)
class Evaluation:
    step: int
    rollouts: int
    """Sampled for training so far."""
    seconds: float
    """Since the process started, less the time in evaluations."""
    responses: list[str]
    """By held-out row, as are the rewards."""
    rewards: list[float]


def run_ours(recipe: Path, settings: Sequence[str]) -> list[Evaluation]:
    with tempfile.TemporaryDirectory() as folder:
        command = [*TIDEMILL, "train", str(recipe), "--out", folder, *(f"--set={each}" for each in settings)]
        started, ended = time.monotonic(), {}
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout
            for line in process.stdout:
                if found := re.match(r"step +(\d+)/", line):  # which is printed after the step's evaluation
                    ended[int(found[1])] = time.monotonic() - started
                print(line, end="", file=sys.stderr)
        require(process.returncode == 0, "tidemill train failed")
        print(f"The whole command took {time.monotonic() - started:.0f} s.", flush=True)

        evaluations, rollouts, evaluating_s = [], 0, 0.0
        for line in read_lines(Path(folder, "metrics.jsonl")):
            files = f"{folder}/rollouts/{(step := line['step']):06}"
            rollouts += pq.read_metadata(f"{files}-train.parquet").num_rows if step else 0
            if "eval/reward" in line:
                evaluating_s += line["time/eval"]
                answers = pq.read_table(f"{files}-eval.parquet").sort_by("row").to_pydict()
                seconds = ended[step] - evaluating_s
                evaluations.append(Evaluation(step, rollouts, seconds, answers["response"], answers["reward"]))
    return evaluations


def run_trl(recipe: Path, settings: Sequence[str]) -> list[Evaluation]:
    """With the recipe's options, and the tasks that Tidemill takes in each step. `tidemill eval` scores its weights."""
    config = load_config(recipe, settings)
    train, rollout, rows = config.train, config.rollout, len(read_lines(config.data.train))
    per_step = train.tasks_per_step * rollout.group_size
    options = {
        "seed": train.seed,
        "max_steps": train.steps,
        "num_generations": rollout.group_size,
        "max_completion_length": rollout.max_new_tokens,
        "temperature": rollout.temperature,
        "learning_rate": train.learning_rate,
        "lr_scheduler_type": train.schedule,
        "max_grad_norm": train.max_grad_norm,
        "per_device_train_batch_size": _PEER_BATCH_SIZE,
        "gradient_accumulation_steps": per_step // _PEER_BATCH_SIZE,
    }
    with tempfile.TemporaryDirectory() as folder:
        job = {
            "model": config.model.name,
            "rows": str(config.data.train),
            "order": [row_at(number, rows, train.seed)[1] for number in range(train.steps * train.tasks_per_step)],
            "evaluated_steps": [*range(0, train.steps, train.eval_every), train.steps],
            "settings": options | _PEER_SETTINGS,
            "folder": folder,
            "started": time.time(),
        }
        ended = run_part("parts.learning.peer", json.dumps(job), env={"GLIBC_TUNABLES": KEEP_PAGES})
        return [
            Evaluation(int(step), int(step) * per_step, seconds, *_answers(Path(folder, step), recipe, settings))
            for step, seconds in ended.items()
        ]


def _answers(model: Path, recipe: Path, settings: Sequence[str]) -> tuple[list[str], list[float]]:
    options = ["--config", str(recipe), "--out", f"{model}.jsonl", *(f"--set={each}" for each in settings)]
    subprocess.run([*TIDEMILL, "eval", str(model), *options], stdout=sys.stderr, check=True)
    tasks = sorted(read_lines(Path(f"{model}.jsonl")), key=lambda task: task["row"])
    return [task["rollouts"][0]["response"] for task in tasks], [task["reward"] for task in tasks]
