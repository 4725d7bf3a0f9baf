"""Run folders as earlier releases left them. Never make one again: add another for each new format.

`format-1` was trained for two steps on the model in `base`, and its project has moved since.
"""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants
from safetensors.torch import load_file
from typer.testing import CliRunner

import tidemill
from tests import hub, project
from tests.project import lines
from tidemill.cli.app import app
from tidemill.dashboard.rollouts import Query
from tidemill.dashboard.runs import Run

STORED = Path(__file__).with_name("stored")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.cache_with(tmp_path / "hub", STORED / "base", "tests/tiny")))
    return shutil.copytree(STORED / "format-1", tmp_path / "project") / "run"


def test_format_1_opens_in_the_dashboard(stored):
    run = Run(stored)
    assert (run.overview()["state"], run.curves()["eval/reward"]["steps"]) == ("finished", [0, 2])
    groups = run.groups(Query(oldest_first=True))["groups"]
    assert [(group["step"], len(group["runs"])) for group in groups] == [(1, 4), (1, 4), (2, 4), (2, 4)]


def test_format_1_evaluates_as_it_did(ray_cluster, stored):
    shown = CliRunner().invoke(app, ["eval", str(stored), "--config", str(stored.parent), "--json"])
    assert json.loads(shown.stdout)["reward"] == pytest.approx(lines(stored / "metrics.jsonl")[-1]["eval/reward"])


@pytest.mark.parametrize("part", ["", "checkpoints/step-000002"])
@pytest.mark.slow
def test_format_1_is_exported_with_its_results(stored, part):
    project.invoke("export", stored / part, out := stored.with_name("out"))
    assert project.weights(out).equal(project.weights(stored / "model"))
    assert f"| {lines(stored / 'metrics.jsonl')[-1]['eval/reward']:.3f} | +0.167 (" in (out / "README.md").read_text()


def test_format_1_resumes_with_its_weights_its_optimiser_and_its_place_in_the_data(ray_cluster, stored):
    before = {name: lines(stored / name) for name in ("ledger.jsonl", "metrics.jsonl")}
    left = project.weights(stored / "model")
    run = tidemill.train(stored.parent, out=stored, overrides=["train.steps=3"])

    assert all(lines(stored / name)[: len(old)] == old for name, old in before.items())
    trained = [entry for entry in lines(stored / "ledger.jsonl") if entry["outcome"] == "trained"]
    assert [entry["task"] for entry in trained] == [f"train/{number}" for number in range(6)]
    assert sorted(entry["row"] for entry in trained) == list(range(6))
    state = load_file(stored / "checkpoints/step-000003/optimizer.safetensors")
    assert {int(value) for name, value in state.items() if name.endswith("/step")} == {3}
    # AdamW moves no weight by much more than the learning rate in a step.
    assert 0 < (project.weights(run.model) - left).abs().max() < 0.12
    assert (project.weights(STORED / "base") - left).abs().max() > 0.18
