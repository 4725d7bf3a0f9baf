"""Run folders with known contents, and the dashboard's command on them."""

import json
import re
import signal
import subprocess
from contextlib import contextmanager
from dataclasses import asdict

import pyarrow as pa
import pyarrow.parquet as pq

from tests.project import TIDEMILL
from tidemill.data.config import DataConfig
from tidemill.model.config import ModelConfig
from tidemill.run.config import RunConfig, TrainConfig
from tidemill.run.folder.record import ROLLOUTS
from tidemill.run.folder.run_folder import RunFolder

ROWS = 6
TRACEBACK = 'Traceback (most recent call last):\n  File "reward.py", line 2, in score\nKeyError: <b>gold</b>'


def chat(text):
    return f"<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"


def turn(step, row, rollout, **changes):
    """In rows from 1, rollout 1 earns more at every step. Row 0 has no spread."""
    usual = {"step": step, "split": "train", "task": f"train/{ROWS * step + row}", "source": "", "row": row}
    usual |= {
        "run": rollout,
        "turn": 0,
        "continues": False,
        "prompt": chat(f"Question {row}"),
        "response": f"Answer {step}.{row}.{rollout}",
    }
    usual |= {
        "reward": rollout * step / 10 * (row > 0),
        "advantage": (2 * rollout - 1) * (row > 0),
        "response_tokens": 3,
    }
    return usual | {"prompt_tokens": 9, "finish_reason": "end", "ending": "", "error": ""} | changes


def make(path, steps, seed=0, **metrics):
    config = RunConfig(model=ModelConfig(name="a/model"), data=DataConfig(), train=TrainConfig(steps=99, seed=seed))
    (path / "rollouts").mkdir(parents=True)
    (path / "run.json").write_text(json.dumps({"format_version": 1, "config": asdict(config)}))
    for step in range(1, steps + 1):
        add_step(RunFolder(path), step, **metrics)
    return RunFolder(path)


def add_step(folder, step, turns=None, **metrics):
    turns = turns or [turn(step, row, rollout) for row in range(ROWS) for rollout in range(2)]
    pq.write_table(pa.Table.from_pylist(turns, ROLLOUTS), folder.rollouts(step, "train"))
    tasks = {each["task"]: each["row"] for each in turns}
    folder.ledger.append({"task": task, "row": row, "step": step, "outcome": "trained"} for task, row in tasks.items())
    times = {"time/step": 4.0, "time/rollout": 1.0, "time/train": 2.5, "time/publish": 0.0, "time/model": 3.0}
    usual = {"reward/mean": step / 10, "train/entropy": 1.0, "train/kl": 0.1, "train/logprob_gap": 1e-5}
    folder.metrics.append([{"step": step, "rollout/response_length": 3.0} | usual | times | metrics])


def fail(folder, step, row):
    folder.ledger.append([{"task": f"train/x{row}", "row": row, "step": step, "outcome": "failed", "error": TRACEBACK}])


@contextmanager
def serving(*folders):
    """Yields the address that the command prints."""
    command = [*TIDEMILL, "dashboard", *folders, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+/", process.stdout.readline())[0]
        finally:
            process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=60)[1], process.returncode) == ("", 0)
