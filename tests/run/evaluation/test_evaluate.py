"""`tidemill eval` with `--out` and `--against`, on checkpoints."""

import json
import re
import shutil

import pyarrow.parquet as pq
import pytest

from tests import project
from tests.project import invoke, invoke_for_json
from tests.run.folder.test_run_folder import Run
from tidemill import evaluate
from tidemill.core.errors import InputError
from tidemill.run.evaluation.target import load_target


def recorded(run, step):
    turns = pq.read_table(run.folder / f"rollouts/{step:06d}-eval.parquet").sort_by("row").to_pylist()
    return [(turn["response"], turn["reward"]) for turn in turns]


def answers(lines):
    return [(rollout["response"], line["reward"]) for line in lines for rollout in line["rollouts"]]


@pytest.mark.slow
def test_a_checkpoint_against_the_base_gives_each_tasks_answers_as_the_run_had_them(ray_cluster, unbroken, tmp_path):
    base, checkpoint = unbroken.folder.parents[1] / "model", unbroken.folder / "checkpoints/step-000002"
    (out := tmp_path / "tasks.jsonl").write_text('{"row": 0, "task": {}, "rollouts": []}\n')  # an earlier one
    printed, lines = invoke_for_json("eval", checkpoint, "--against", base, "--out", out), project.lines(out)
    assert [line["task"] for line in lines] == [{"prompt": f"held out {row}", "answer": f"e{row}"} for row in range(2)]
    assert answers(lines) == recorded(unbroken, 2) != recorded(unbroken, 4)
    assert answers(line["against"] for line in lines) == recorded(unbroken, 0)
    rewards = [unbroken.metrics[step]["eval/reward"] for step in (2, 0)]
    assert [printed["reward"], printed["against"]["reward"]] == pytest.approx(rewards)
    assert printed["difference"]["value"] == pytest.approx(rewards[0] - rewards[1])


@pytest.mark.slow
def test_tasks_are_won_and_lost_and_one_that_fails_is_in_neither(ray_cluster, unbroken, tmp_path):
    base = unbroken.folder.parents[1] / "model"
    said = [[text for text, _ in recorded(unbroken, step)] for step in (0, 4)]
    row = next(row for row in range(2) if said[0][row] != said[1][row])
    wanted = [said[1][row], said[0][row], said[1][row], "neither", None]
    project.write_lines(
        data := tmp_path / "t.jsonl", [{"prompt": f"held out {row}", "wanted": each} for each in wanted]
    )
    (tmp_path / "r.py").write_text("def same(response, wanted):\n    return float(response == wanted + '')\n")
    options = ["--data", data, "--reward", f"{tmp_path / 'r.py'}:same", "--set", "scheduler.max_retry_times=0"]
    finished = invoke("eval", unbroken.folder, "--against", base, *options, "--out", tmp_path / "new/out.jsonl")
    expected = r"on the 4 tasks of both\ndifference +\+0\.250 .* may be chance\nwon +2\n  line 1: 0\.00 to 1\.00 .*\n"
    assert re.search(
        expected + r"  line 3: .*\nlost +1\n  line 2: 1\.00 to 0\.00  held out \d\ntied +1\n", finished.stdout
    )
    assert "1 of 5 tasks have no reward" in finished.stderr
    lines = project.lines(tmp_path / "new/out.jsonl")
    assert [line["outcome"] for line in lines] == ["won", "lost", "won", "tied", None]
    assert "TypeError" in lines[4]["error"] and lines[4]["rollouts"][0]["response"] == said[1][row]


@pytest.mark.slow
def test_a_model_against_itself_ties_on_every_task_also_when_it_samples(ray_cluster, unbroken):
    checkpoint, rows = unbroken.folder / "checkpoints/step-000004", [{"prompt": f"new {n}"} for n in range(5)]
    evaluation = evaluate(unbroken, data=rows, reward=lambda response: len(response), samples=3, against=checkpoint)
    assert (evaluation.metrics["tied"], evaluation.metrics["difference"]["value"]) == (5, 0)
    assert len({rollout["response"] for task in evaluation.tasks for rollout in task["rollouts"]}) > 5


def test_bad_input_gets_one_message_before_any_model_loads_and_no_file_is_lost(unbroken, tmp_path):
    run = unbroken.folder
    moved = shutil.copytree(run / "checkpoints/step-000002", tmp_path / "moved")
    for arguments, message in [
        ([run, "--out", run.parents[1] / "eval.jsonl"], "is not from an evaluation"),
        ([run, "--out", tmp_path], "is not from an evaluation"),
        ([run, "--out", moved / "state.json/out.jsonl"], "can't be written"),
        ([run, "--out", tmp_path / "out.csv"], "writes JSON Lines"),
        ([run, "--against", tmp_path / "nowhere"], "--against: no folder"),
        ([run, "--against", moved], "a checkpoint outside its run's folder"),
        ([run / "checkpoints/step-000001"], "There is no checkpoint"),
        ([run / "model", "--best"], "has no best checkpoint"),
    ]:
        with pytest.raises(InputError, match=re.escape(message)):
            invoke("eval", *arguments)


def test_the_files_of_a_mixture_take_overrides_of_what_they_have_inherited(tmp_path, model_folder):
    run, data = Run(tmp_path, model_folder), {"train": tmp_path / "train.jsonl", "eval": tmp_path / "eval.jsonl"}
    own = {"data": data | {"messages": [{"role": "system", "content": "Own."}]}, "reward": {"name": "exact_match"}}
    run.config = {
        "model": {"name": run.base},
        "reward": {"name": "math"},
        "mixture": {"a": {"data": data}, "b": own},
    }
    run.stop_at(1)
    target = load_target(
        run.folder.path, reward="number", overrides=['data.messages=[{role="system", content="New."}]']
    )
    settings = [(each.reward.name, each.data.messages[0]["content"]) for each in target.inputs.config.sources.values()]
    assert settings == [("number", "New."), ("exact_match", "Own.")]


@pytest.mark.parametrize("table", [{0: "a"}, {"a"}], ids=["numbers as keys", "a set"])
def test_arguments_that_a_runs_folder_cannot_hold_are_never_taken_from_it(tmp_path, model_folder, table):
    run = Run(tmp_path, model_folder, "def score(response, table):\n    return 0\n")
    run.use({"name": f"{tmp_path}/reward.py:score", "args": {"table": table}})
    run.stop_at(1)
    with pytest.raises(InputError, match="arguments that JSON can't hold"):
        load_target(run.folder.path, data=tmp_path / "eval.jsonl")
    for given in ({"config": run.config}, {"reward": "number"}):
        assert load_target(run.folder.path, data=tmp_path / "eval.jsonl", **given).checkpoint


def test_settings_that_are_not_used_are_named_and_a_config_needs_no_training_tasks(unbroken):
    rows = [{"prompt": "?", "answer": "4"}]
    assert "without its run's prompts" in load_target(unbroken.model, data=rows).warnings[0]
    assert "model.name has no effect" in load_target(unbroken, overrides=["model.name=other"]).warnings[0]
    target = load_target(unbroken.model, {"rollout": {"max_new_tokens": 3}}, rows, "number")
    assert (target.inputs.config.rollout.max_new_tokens, target.warnings) == (3, [])


@pytest.mark.slow
@pytest.mark.parametrize("command", ["eval", "try"])
def test_nothing_that_the_users_code_prints_gets_into_the_json(unbroken, tmp_path, command):
    (tmp_path / "r.py").write_text("import os\nprint('read')\ndef loud(response):\n    return os.system('echo loud')\n")
    target = unbroken.folder if command == "eval" else unbroken.folder.parents[1]
    finished = project.command(command, target, "--set", f"reward.name={tmp_path}/r.py:loud", "--json")
    assert json.loads(finished.stdout)["reward"] == 0 and "read" in finished.stderr
