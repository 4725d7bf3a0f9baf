"""`tidemill eval` with `--out` and `--against`, on checkpoints."""

import re
import shutil

import pyarrow.parquet as pq
import pytest

from tests import project
from tests.project import invoke, invoke_for_json
from tidemill import evaluate
from tidemill.core.errors import InputError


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
        ([run, "--against", tmp_path / "nowhere"], "no folder"),
        ([run, "--against", moved], "a checkpoint outside its run's folder"),
        ([run / "checkpoints/step-000001"], "There is no checkpoint"),
        ([run / "model", "--best"], "has no best checkpoint"),
    ]:
        with pytest.raises(InputError, match=re.escape(message)):
            invoke("eval", *arguments)
