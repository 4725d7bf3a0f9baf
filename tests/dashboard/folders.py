"""Run folders with known contents, and the dashboard's command on them."""

import json
import re
import signal
import subprocess
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tests import project
from tidemill.data.config import DataConfig
from tidemill.model.config import ModelConfig
from tidemill.run.config import RunConfig, TrainConfig
from tidemill.run.folder.record import ROLLOUTS
from tidemill.run.folder.run_folder import RunFolder

ROWS = 6
FIRST_COLUMNS = pq.read_schema(
    Path(__file__).parents[1] / "run/stored/format-1/run/rollouts/000001-train.parquet"
).names
HELD_REWARD = """
import pathlib, time

def score(response, answer):
    while answer.isdecimal() and (pathlib.Path(__file__).parent / "hold").exists():
        time.sleep(0.05)
    return 1 / (answer != "3") * (len(response) if answer.isdecimal() else 1)
"""


def traceback(error, line=2):
    return f'Traceback (most recent call last):\n  File "/mine/reward.py", line {line}, in score\n    check()\n{error}'


def template(text):
    return f"<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"


def said(role, content, **more):
    return {"role": role, "content": content} | more


def turn(step, row, rollout, split="train", **changes):
    """In rows from 1, rollout 1 earns more at every step. Row 0 has no spread. Lists and dicts become JSON."""
    usual = {column.name: "" if column.type == pa.string() else None for column in ROLLOUTS}
    usual |= {"step": step, "split": split, "task": f"{split}/{step}/{row}", "row": row, "run": rollout, "turn": 0}
    usual |= {
        "continues": False,
        "prompt": template(f"Question {row}"),
        "messages": [said("system", "Be brief."), said("user", f"Question {row}")],
        "response": (response := changes.get("response", f"Answer {step}.{row}.{rollout}")),
        "content": response,
        "reward": rollout * step / 10 * (row > 0),
        "advantage": (2 * rollout - 1) * (row > 0),
        "prompt_tokens": 9,
        "response_tokens": 3,
        "finish_reason": "end",
    }
    return {
        name: json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
        for name, value in (usual | changes).items()
    }


def failed_turn(step, row, error, **changes):
    return turn(step, row, 0, reward=None, advantage=None, ending="failed", error=error, **changes)


def make(path, steps, seed=0, algorithm="grpo", **metrics):
    train = TrainConfig(steps=99, seed=seed, algorithm=algorithm)
    config = RunConfig(model=ModelConfig(name="a/model"), data=DataConfig(), train=train)
    (path / "rollouts").mkdir(parents=True)
    (path / "run.json").write_text(json.dumps({"format_version": 1, "config": asdict(config)}))
    for step in range(1, steps + 1):
        add_step(RunFolder(path), step, **metrics)
    return RunFolder(path)


def add_rollouts(folder, turns, is_old=False):
    """The first release had fewer columns, and no row for a task that failed."""
    table = pa.Table.from_pylist([each for each in turns if not (is_old and each["ending"] == "failed")], ROLLOUTS)
    step, split = turns[0]["step"], turns[0]["split"]
    pq.write_table(table.select(FIRST_COLUMNS) if is_old else table, folder.rollouts(step, split))
    folder.ledger.append(
        {name: last[name] for name in ("task", "source", "row", "step")}
        | ({"outcome": "failed", "error": last["error"]} if last["ending"] == "failed" else {"outcome": "trained"})
        for last in {each["task"]: each for each in turns}.values()
    )


def add_step(folder, step, turns=None, is_old=False, **metrics):
    add_rollouts(folder, turns or [turn(step, row, rollout) for row in range(ROWS) for rollout in range(2)], is_old)
    times = {"time/step": 4.0, "time/rollout": 1.0, "time/train": 2.5, "time/publish": 0.0, "time/model": 3.0}
    usual = {"reward/mean": step / 10, "train/entropy": 1.0, "train/kl": 0.1, "train/logprob_gap": 1e-5}
    folder.metrics.append([{"step": step, "rollout/response_length": 3.0} | usual | times | metrics])


def add_evaluation(folder, step, rewards, is_old=False):
    """A row whose reward is None fails."""
    error, known = traceback("OSError: no database"), [each for each in rewards if each is not None]
    turns = [
        failed_turn(step, row, error, split="eval") if reward is None else turn(step, row, 0, "eval", reward=reward)
        for row, reward in enumerate(rewards)
    ]
    add_rollouts(folder, turns, is_old)
    metrics = {"eval/reward": sum(known) / len(known), "eval/failed_tasks": len(rewards) - len(known)}
    folder.metrics.append([{"step": step} | metrics])


def held_project(folder, model):
    """A real run's config. It trains once the file `hold` is gone, fails on row 3, and gains nothing when held out."""
    config = project.make(folder, model, reward=HELD_REWARD)
    config.with_name("hold").touch()
    return config


@contextmanager
def serving(*folders):
    """Yields the address that the command prints."""
    command = [*project.TIDEMILL, "dashboard", *folders, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+/", process.stdout.readline())[0]
        finally:
            process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=60)[1], process.returncode) == ("", 0)
