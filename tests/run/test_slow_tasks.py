"""Over-rollout, dynamic timeouts and retries as options of a run."""

import shutil

import pytest

import tidemill
from tests import project
from tests.project import lines
from tidemill.data.order import row_at

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_cluster")]

WORKFLOW = """
import asyncio, os
from pathlib import Path
from tidemill import Workflow

class Uneven(Workflow):
    is_async = can_repeat = True

    async def run_async(self):
        row, faults = self.task.raw_task["answer"], self.task.workflow_args
        seen = Path(__file__).with_name(f"seen-{self.task.seed}")
        if faults.get(row) == "is slow":
            if self.model.model_version + 1 not in (5, 7):  # the steps that wait for everything
                await asyncio.Event().wait()
        elif row in faults and not seen.exists():
            seen.touch()
            if faults[row] == "raises":
                raise ValueError("the first time")
            if faults[row] == "dies":
                os._exit(1)
            await asyncio.Event().wait()
        answers = await self.model.chat_async(self.task.messages, n=self.repeat_times)
        for run, answer in enumerate(answers):
            answer.eid.run, answer.reward = run, float(answer.tokens.sum())
        return answers
"""


def train(tmp_path, model_folder, *overrides, rows=4):
    config = project.make(tmp_path, model_folder, rows=rows)
    (tmp_path / "flow.py").write_text(WORKFLOW)
    common = ["workflow.name=flow.py:Uneven", "data.eval=", "train.tasks_per_step=4"]
    result = tidemill.train(config, overrides=[*common, *overrides])
    return result.metrics, lines(result.folder / "ledger.jsonl")


def column(metrics, name):
    return [line[f"rollout/{name}"] for line in metrics]


OVER_ROLLOUT = ["scheduler.over_rollout.ratio=0.25", "train.steps=7", "workflow.args={2='is slow'}"]


def assert_the_slow_row_came_again(metrics, ledger):
    assert column(metrics, "left_behind") == [1, 1, 1, 1, 0, 1, 0]
    assert column(metrics, "came_again") == [0, 0, 0, 0, 4, 0, 1]
    assert sorted(entry["task"] for entry in ledger) == sorted(f"train/{number}" for number in range(28))
    assert {entry["outcome"] for entry in ledger} == {"trained"}
    late = [(entry["row"], entry["left_behind_at"], entry["step"]) for entry in ledger if "left_behind_at" in entry]
    assert late == [(2, 1, 5), (2, 2, 5), (2, 3, 5), (2, 4, 5), (2, 6, 7)]


def test_tasks_that_are_left_behind_come_again_also_after_a_crash(tmp_path, model_folder):
    options = [*OVER_ROLLOUT, "train.checkpoint_every=3", "train.keep_checkpoints=3"]
    assert_the_slow_row_came_again(*train(tmp_path, model_folder, *options))

    # Back to how a crash after step 3 would have left things.
    for folder in ("model", "checkpoints/step-000006", "checkpoints/step-000007"):
        shutil.rmtree(tmp_path / "runs/config" / folder)
    with pytest.raises(tidemill.TidemillError, match="has left tasks behind for a later step"):
        train(tmp_path, model_folder, *options, "train.steps=3")
    assert_the_slow_row_came_again(*train(tmp_path, model_folder, *options))


def test_retries_timeouts_and_dead_runners_reach_the_ledger_and_the_metrics(tmp_path, model_folder):
    # In the order of seed 0, one of these rows comes in each step.
    raises, second, third = (row_at(position, 12, 0)[1] for position in (0, 4, 8))
    faults = f"workflow.args={{{raises}='raises', {second}='hangs', {third}='dies'}}"
    dynamic = "scheduler.dynamic_timeout={enable=true, ratio=20, warmup_tasks=4}"
    metrics, ledger = train(tmp_path, model_folder, faults, dynamic, "train.steps=3", rows=12)

    assert {entry["outcome"] for entry in ledger} == {"trained"}
    assert {entry["row"]: entry.get("timeouts", 0) for entry in ledger if entry["attempts"] > 1} == {
        raises: 0,
        second: 1,
    }
    assert [entry.get("interruptions") for entry in ledger] == [None] * 8 + [1] * 4
    assert [column(metrics, name) for name in ("retries", "timeouts", "interruptions", "replaced_runners")] == [
        [1, 1, 0],
        [0, 1, 0],
        [0, 0, 4],
        [0, 0, 1],
    ]
    assert column(metrics, "time_limit")[0] == 3600 > column(metrics, "time_limit")[1]


def test_quick_failures_do_not_crowd_out_the_good_tasks(tmp_path, model_folder):
    options = ["scheduler.over_rollout.ratio=0.75", "scheduler.max_retry_times=0", "workflow.args={1='raises'}"]
    _, ledger = train(tmp_path, model_folder, *options, "train.steps=2")
    assert sorted(entry["outcome"] for entry in ledger) == ["failed"] * 2 + ["trained"] * 6
