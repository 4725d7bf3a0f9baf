"""The programs in `examples/`, as they stand."""

import inspect
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tidemill
from tests import project

EXAMPLES = Path(__file__).parents[2] / "examples"
# As a notebook runs a cell: within an event loop, on the main thread.
IN_A_NOTEBOOK = """
import asyncio, runpy, sys

async def cell():
    runpy.run_path(sys.argv[0], run_name="__main__")

del sys.argv[0]
asyncio.run(cell())
assert "ray" not in sys.modules
"""


@pytest.mark.slow
def test_the_grpo_example_takes_the_step_of_tidemill_train(model_folder, ray_cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["grpo.py", str(model_folder), "1"])
    example = runpy.run_path(str(EXAMPLES / "grpo.py"))

    project.write_lines(tmp_path / "train.jsonl", example["tasks"])
    Path("reward.py").write_text(f"from difflib import SequenceMatcher\n{inspect.getsource(example['reward'])}")
    config = {
        "model": {"name": model_folder},
        "data": {"train": "train.jsonl"},
        "reward": {"name": "reward.py:reward"},
        "rollout": example["ROLLOUT"] | {"group_size": example["GROUP_SIZE"]},
        "train": example["TRAIN"] | {"steps": 1, "tasks_per_step": len(example["tasks"])},
    }
    run, saved = tidemill.train(config), tmp_path / "runs/grpo-example"

    ours, theirs = (project.weights(each) - project.weights(model_folder) for each in (saved, run.model))
    rate = example["TRAIN"]["learning_rate"]
    assert theirs.abs().median() == pytest.approx(rate, rel=0.05)
    torch.testing.assert_close(ours, theirs, atol=rate / 100, rtol=0)
    assert example["norm"] == pytest.approx(run.metrics[-1]["train/grad_norm"], rel=1e-5)
    assert {each.name for each in saved.iterdir()} == {each.name for each in run.model.iterdir()}


@pytest.mark.slow
def test_the_dpo_example_learns_in_a_notebook_without_importing_ray(model_folder, tmp_path):
    command = [sys.executable, "-c", IN_A_NOTEBOOK, EXAMPLES / "dpo.py", model_folder, "4"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (finished.returncode, finished.stderr) == (0, "")
    losses = [float(each) for each in re.findall(r"loss (\S+)", finished.stdout)]
    assert len(losses) == 4 and losses[0] == 0.693 > losses[-1] + 0.05
    assert (tmp_path / "runs/dpo-example/adapter_model.safetensors").is_file()
