"""The recipe on reasoning-gym's problems, and what its benchmark makes of the answers."""

import hashlib
import importlib
import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

import tidemill
from tests.project import lines, write_lines
from tidemill.cli.init import write_recipe
from tidemill.run.inputs.read import file_warnings, read_inputs


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_recipe("reasoning", folder := tmp_path_factory.mktemp("mine"))
    return folder


@pytest.fixture
def analysis(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("parts.learning.analysis")


def test_the_held_out_problems_are_those_of_the_published_figures(folder):
    problems = [(row["prompt"], row["answer"]) for row in lines(folder / "eval.jsonl")]
    assert hashlib.sha256(json.dumps(problems).encode()).hexdigest()[:16] == "3988b8e3dca17060"


def test_no_problem_is_posed_twice_or_is_an_example(folder):
    subprocess.run([sys.executable, folder / "make_problems.py", "validation"], check=True)
    prompts = [row["prompt"] for split in ("train", "validation", "eval") for row in lines(folder / f"{split}.jsonl")]
    examples = {message["content"] for prompt in prompts for message in prompt[:-1]}
    assert len({prompt[-1]["content"] for prompt in prompts} - examples) == len(prompts) == 2000 + 256 + 256


def test_it_gives_no_warning_and_needs_no_sandbox(folder, monkeypatch):
    monkeypatch.setattr("tidemill.rewards.builtin.reasoning_gym._start", None)
    assert not file_warnings(read_inputs(folder))


def test_a_wrong_order_or_choice_is_well_formed_and_a_wrong_item_is_not(folder, analysis):
    assert all(analysis.is_well_formed(row["answer"], row) for row in lines(folder / "eval.jsonl"))
    words, numbers = {"metadata": {"words": ["a", "b", "c"]}}, {"metadata": {"original_numbers": ["4", "17"]}}
    replies = ["b, a, c", "c, b", "c, b, b", "c b a", "['4', '17']", "[]", "['5']", "[4]"]
    assert [each for each in replies if analysis.is_well_formed(each, words)] == ["b, a, c"]
    assert [each for each in replies if analysis.is_well_formed(each, numbers)] == ["['4', '17']", "[]"]


def test_the_cost_of_a_gain_is_that_of_its_first_crossing(analysis):
    curve = [
        analysis.Evaluation(step, 64 * step, 10.0 + step, [], [reward])
        for step, reward in [(0, 0.3), (5, 0.4), (10, 0.6), (15, 0.3), (20, 0.7)]
    ]
    assert analysis.cost_of_gain(curve, 0.15, "seconds") == pytest.approx(16.25)
    assert analysis.cost_of_gain(curve, 0.2, "rollouts") == pytest.approx(480)
    assert analysis.cost_of_gain(curve, 0.5, "rollouts") == math.inf


def gain(folder, out, *overrides):
    # One thread, since other tests have the second core.
    options = ["model.device=cpu", "model.threads=1", "train.eval_every=0", "train.checkpoint_every=0", *overrides]
    first, *_, last = tidemill.train(folder / "config.toml", out=out, overrides=options).metrics
    return last["eval/reward"] - first["eval/reward"]


@pytest.mark.slow
def test_twenty_steps_learn_to_reverse_words(folder, tmp_path, real_model, ray_cluster):
    """The half of each step, and of the held-out problems, that the gain is from."""
    for split in ("train", "eval"):
        rows = lines(folder / f"{split}.jsonl")
        write_lines(tmp_path / f"{split}.jsonl", [row for row in rows if "words" in row["metadata"]])
    half = [f"data.train={tmp_path}/train.jsonl", f"data.eval={tmp_path}/eval.jsonl", "train.tasks_per_step=4"]
    assert gain(folder, tmp_path / "run", *half, "train.steps=20") >= 0.12


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.timeout(1500)
def test_the_whole_recipe_learns(folder, tmp_path, real_model, ray_cluster):
    assert gain(folder, tmp_path / "run") >= 0.15
