"""Whole runs of the tiny model, through `tidemill.train` on one shared Ray."""

import json
import re
import shutil
import statistics
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import tidemill
from tests import project, tiny
from tests.project import lines

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_cluster")]

# Six rows at two a step: step 111 ends an epoch exactly.
LONG = ["train.steps=120", "train.eval_every=40", "train.checkpoint_every=37", "rollout.temperature=0.8"]


@pytest.fixture(scope="module")
def learnt(ray_cluster, tmp_path_factory, model_folder):
    return tidemill.train(project.make(tmp_path_factory.mktemp("learnt"), model_folder), overrides=LONG)


def trained(folder):
    return [entry for entry in lines(folder / "ledger.jsonl") if entry["task"].startswith("train/")]


def rollouts(folder, split="train"):
    return [row for row in pq.read_table(folder / "rollouts").to_pylist() if row["split"] == split]


def test_the_reward_rises_while_sampler_and_trainer_agree(learnt):
    rewards = [line["reward/mean"] for line in learnt.metrics[1:]]
    assert statistics.fmean(rewards[-20:]) > statistics.fmean(rewards[:20]) + 0.2
    assert max(line["train/logprob_gap"] for line in learnt.metrics[1:]) < 1e-4


def test_the_run_folder_has_each_step_and_task_once(learnt):
    folder, ledger = learnt.folder, lines(learnt.folder / "ledger.jsonl")
    manifest = json.loads((folder / "run.json").read_text())
    assert (manifest["format_version"], manifest["config"]["train"]["steps"]) == (1, 120)
    assert manifest["versions"]["torch"] == torch.__version__
    assert [line["step"] for line in lines(folder / "metrics.jsonl")] == list(range(121))
    assert [line["step"] for line in learnt.metrics if "eval/reward" in line] == [0, 40, 80, 120]
    assert len({entry["task"] for entry in ledger}) == len(ledger)
    assert Counter((entry["outcome"], entry["attempts"]) for entry in ledger) == {
        ("trained", 1): 240,
        ("evaluated", 1): 8,
    }
    assert Counter(entry["row"] for entry in trained(folder)) == dict.fromkeys(range(6), 40)
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["step-000111", "step-000120"]

    first_step = [row for row in rollouts(folder) if row["step"] == 1]
    assert len(first_step) == 8 and all(f"task {row['row']}" in row["prompt"] for row in first_step)
    assert statistics.fmean(row["reward"] for row in first_step) == pytest.approx(learnt.metrics[1]["reward/mean"])
    assert learnt.metrics[1]["reward/parts/letters"] == pytest.approx(learnt.metrics[1]["reward/mean"])


def test_the_saved_model_gives_the_last_evaluation_in_plain_transformers(learnt):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(learnt.model),
        AutoTokenizer.from_pretrained(learnt.model),
    )
    last = [row for row in rollouts(learnt.folder, "eval") if row["step"] == 120]
    assert len(last) == 2
    for row in last:
        ids = tokenizer(row["prompt"], return_tensors="pt").input_ids
        answer = model.generate(ids, max_new_tokens=6)[0, ids.shape[1] :]
        assert tokenizer.decode(answer, skip_special_tokens=True) == row["response"]


def test_a_resume_at_the_end_of_an_epoch_equals_an_unbroken_run(learnt, tmp_path, model_folder):
    project.make(tmp_path / "moved", model_folder)
    project.as_after(111, learnt, tmp_path / "moved/runs/config")
    resources = ["scheduler.max_repeat_times_per_runner=3", "train.micro_batch_tokens=40", "store.units=2"]
    resumed = tidemill.train(tmp_path / "moved/config.toml", overrides=LONG + resources)

    assert [line["step"] for line in resumed.metrics] == list(range(121))
    assert trained(resumed.folder) == trained(learnt.folder)
    answers = [sorted((r["task"], r["run"], r["response"]) for r in rollouts(run.folder)) for run in (resumed, learnt)]
    assert answers[0] == answers[1]
    checkpoint = load_file(learnt.folder / "checkpoints/step-000111/weights.safetensors")
    change = project.weights(learnt.model) - torch.cat([each.flatten() for _, each in sorted(checkpoint.items())])
    assert (project.weights(resumed.model) - project.weights(learnt.model)).norm() < 1e-3 * change.norm()


def test_a_finished_run_is_left_as_it_is(learnt, capsys):
    before = project.contents(learnt.folder)
    assert tidemill.train(learnt.folder.parents[1], overrides=LONG) == learnt
    assert "already finished" in capsys.readouterr().out
    assert project.contents(learnt.folder) == before


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("train.learning_rate=0.5", "train.learning_rate was 0.001, and is now 0.5"),
        ("data.train=eval.jsonl", "data.train had other rows"),
        ("reward.name=exact_match", "reward.name was"),
        ("train.steps=100", "already at step 120"),
    ],
)
def test_a_change_of_meaning_is_refused_by_name_and_touches_nothing(learnt, override, cause):
    before = project.contents(learnt.folder)
    with pytest.raises(tidemill.TidemillError, match=cause):
        tidemill.train(learnt.folder.parents[1], overrides=[*LONG, override])
    assert project.contents(learnt.folder) == before


def test_a_finished_run_without_its_checkpoints_is_not_started_over(learnt, tmp_path):
    shutil.copytree(learnt.folder, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    with pytest.raises(tidemill.TidemillError, match="its checkpoint is gone"):
        tidemill.train(learnt.folder.parents[1], out=tmp_path / "run", overrides=[*LONG, "train.steps=130"])


def test_each_way_that_a_task_can_end_reaches_the_ledger(tmp_path, model_folder, capsys):
    missing = iter([1, None, 0])

    def score(response, answer):
        if answer == "raises":
            raise ZeroDivisionError("as arranged")
        return next(missing) if answer == "partly missing" else {"equal": 0.2, "missing": None}[answer]

    answers = ["raises", "partly missing", "equal", "missing", "too long"]
    project.write_lines(
        tmp_path / "t.jsonl", [{"prompt": "x" * 200 if a == "too long" else a, "answer": a} for a in answers]
    )
    config = {
        "model": {"name": model_folder, "device": "cpu", "threads": 1},
        "data": {"train": tmp_path / "t.jsonl"},
        "reward": {"name": score, "processes": 1},
        "rollout": {"group_size": 3, "max_new_tokens": 4},
        "train": {"steps": 1, "tasks_per_step": 5},
    }
    result = tidemill.train(config, out=tmp_path / "run")

    ledger = sorted(trained(result.folder), key=lambda entry: entry["row"])
    assert [entry["outcome"] for entry in ledger] == ["failed", "trained", "trained", "dropped", "dropped"]
    assert [entry["attempts"] for entry in ledger] == [3, 1, 1, 1, 1]
    assert "ZeroDivisionError: as arranged" in ledger[0]["error"]
    assert "no room in a context of 128" in ledger[4]["reason"]

    by_row = {row: [each for each in rollouts(result.folder) if each["row"] == row] for row in range(5)}
    assert [each["advantage"] for each in by_row[1]] == [
        pytest.approx(0.707, abs=1e-3),
        None,
        pytest.approx(-0.707, abs=1e-3),
    ]
    assert [each["advantage"] for each in by_row[2]] == [0, 0, 0]
    assert [(each["ending"], each["reward"]) for each in by_row[0]] == [("failed", None)] * 3
    assert [(each["ending"], each["response"]) for each in by_row[4]] == [("dropped", "")]
    (metrics,) = result.metrics
    assert metrics["reward/mean"] == pytest.approx((1 + 0 + 3 * 0.2) / 5)
    assert [metrics[name] for name in ("reward/missing", "rollout/failed_tasks", "rollout/dropped_tasks")] == [4, 1, 2]
    assert metrics["train/tokens"] == sum(each["response_tokens"] for each in by_row[1] if each["advantage"])
    said = capsys.readouterr().out
    assert "1 of 5 prompts are too long" in said and "t.jsonl, line 1 failed" in said


def test_a_run_whose_every_task_fails_stops_and_resumes_once_mended(tmp_path, model_folder):
    config = project.make(tmp_path, model_folder, reward="def score(response, answer):\n    return int(answer[1])\n")
    with pytest.raises(tidemill.TidemillError, match=r"(?s)Every training task of step 1 failed.*line 2.*IndexError"):
        tidemill.train(config)
    assert [entry["outcome"] for entry in trained(tmp_path / "runs/config")] == ["failed"] * 2

    (tmp_path / "reward.py").write_text("def score(response, answer):\n    return 0.2 + 0\n")
    result = tidemill.train(config)
    assert [entry["outcome"] for entry in trained(result.folder)] == ["trained"] * 8
    # No group had any spread: nothing has moved, and the sampler has been watched all the same.
    assert torch.equal(project.weights(result.model), project.weights(model_folder))
    assert all(line["train/tokens"] == 0 and line["train/logprob_gap"] < 1e-4 for line in result.metrics[1:])


WORKFLOW = """
import sys
from tidemill import Workflow

class TwoTurns(Workflow):
    def run(self):
        assert "transformers" not in sys.modules and "tensordict" not in sys.modules
        (first,) = self.model.chat(self.task.messages)
        again = {"role": "user", "content": self.task.workflow_args["again"]}
        (second,) = self.model.chat([*self.task.messages, {"role": "assistant", "content": first.response_text}, again])
        assert second.tokens[: len(first.tokens)].tolist() == first.tokens.tolist()
        second.eid.step, second.reward = 1, float(second.tokens.sum())
        return [first, second]
"""


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_a_workflow_of_two_turns_trains_on_the_sampled_ids_and_end_tokens(tmp_path, kind, capsys):
    # So many end ids that some answers end on one of them.
    config = project.make(tmp_path, tiny.save(tmp_path / "model", kind, eos_token_id=[tiny.END, *range(200, 240)]))
    (tmp_path / "flow.py").write_text(WORKFLOW)
    result = tidemill.train(config, overrides=["workflow.name=flow.py:TwoTurns", 'workflow.args={again="Again"}'])

    turns = rollouts(result.folder)
    assert {turn["finish_reason"] for turn in turns} == {"end", "length"}
    assert all(
        first["advantage"] == second["advantage"] != 0 for first, second in zip(turns[::2], turns[1::2], strict=True)
    )
    for line in result.metrics[1:]:
        assert line["train/tokens"] == line["rollout/response_tokens"]
        assert line["train/logprob_gap"] < 1e-4
    assert capsys.readouterr().out.count("plain path") == (kind == "bloom")


def test_the_docs_name_every_metric_and_column_of_a_run(learnt):
    page = "".join(
        Path(__file__).parents[2].joinpath("docs/reference", name).read_text()
        for name in ("metrics.md", "run-folder.md")
    )
    records = [*learnt.metrics, *lines(learnt.folder / "ledger.jsonl"), *rollouts(learnt.folder)]
    assert {key.replace("letters", "NAME") for each in records for key in each} <= set(re.findall("`(.+?)`", page))
