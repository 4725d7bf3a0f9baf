"""A user's folder with a config, tasks and a reward for the tiny model, and reading back what a run wrote."""

import json
import os
import shutil
import subprocess
import sys
from unittest import mock

REWARD = """
def score(response, answer):
    return {"letters": sum(character.isalpha() for character in response) / 6}
"""
CONFIG = """
[model]
name = "{model}"
device = "cpu"
threads = 1
[data]
train = "train.jsonl"
eval = "eval.jsonl"
[reward]
name = "reward.py:score"
[rollout]
group_size = 4
max_new_tokens = 6
[train]
steps = 4
tasks_per_step = 2
learning_rate = 1e-3
eval_every = 2
checkpoint_every = 2
"""
TIDEMILL = [sys.executable, "-m", "tidemill"]


def make(folder, model, reward=REWARD, rows=6):
    """Returns the config's path."""
    folder.mkdir(parents=True, exist_ok=True)
    write_lines(folder / "train.jsonl", [{"prompt": f"task {row}", "answer": str(row)} for row in range(rows)])
    write_lines(folder / "eval.jsonl", [{"prompt": f"held out {row}", "answer": f"e{row}"} for row in range(2)])
    (folder / "reward.py").write_text(reward)
    (folder / "config.toml").write_text(CONFIG.format(model=model))
    return folder / "config.toml"


def as_after(step, run, out):
    """A copy of a run's folder, as a crash would have left it at some time after that step's checkpoint."""
    shutil.copytree(run.folder, out, ignore=shutil.ignore_patterns("model"))
    for checkpoint in out.glob("checkpoints/step-*"):
        if int(checkpoint.name.removeprefix("step-")) > step:
            shutil.rmtree(checkpoint)
    assert (out / f"checkpoints/step-{step:06}").is_dir()
    return out


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def lines(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def weights(model):
    import torch
    from safetensors.torch import load_file

    return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(model / "model.safetensors").items())])


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def command(*arguments, **options):
    return subprocess.run([*TIDEMILL, *map(str, arguments)], capture_output=True, text=True, **options)


def invoke(*arguments):
    """The command in this process. A `TidemillError` is raised, in place of its message and exit."""
    from typer.testing import CliRunner

    from tidemill.cli.app import app

    with mock.patch.dict(os.environ):  # which a command may change, as its process's own
        return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)


def invoke_for_json(*arguments):
    return json.loads(invoke(*arguments, "--json").stdout)


def assert_equal_runs(run, unbroken, atol=1e-4):
    import torch

    assert lines(run.folder / "ledger.jsonl") == lines(unbroken.folder / "ledger.jsonl")
    assert [line["step"] for line in run.metrics] == [line["step"] for line in unbroken.metrics]
    torch.testing.assert_close(weights(run.model), weights(unbroken.model), atol=atol, rtol=0)


def assert_sampled_with_the_trainer_s_weights(metrics):
    assert max(line["train/logprob_gap"] for line in metrics[1:]) < 1e-4
    assert all(line["train/grad_norm"] > 0 for line in metrics[1:])
