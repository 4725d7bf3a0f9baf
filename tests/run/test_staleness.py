"""Asynchronous runs: rollouts go on while the trainer works, within the bound, and a resume loses none of them."""

import asyncio

import pytest

import tidemill
from tests import project
from tests.project import lines
from tidemill.data.order import row_at
from tidemill.run.loop import Loop

pytestmark = pytest.mark.usefixtures("ray_cluster")

WORKFLOW = """
import asyncio
from pathlib import Path
from tidemill import Workflow

HERE = Path(__file__).parent

class Logged(Workflow):
    is_async = can_repeat = True

    async def run_async(self):
        row = self.task.raw_task["answer"]
        answers = await self.model.chat_async(self.task.messages, n=self.repeat_times)
        with (HERE / "sampled").open("a") as log:
            print(row, min(int(each.versions.min()) for each in answers), file=log)
        while (HERE / f"hold-{row}").exists():
            await asyncio.sleep(0.02)
        for run, answer in enumerate(answers):
            answer.eid.run, answer.reward = run, float(answer.tokens.sum())
            answer.versions -= self.task.workflow_args.get("age", 0)
        return answers
"""


class Crash(Exception):
    pass


def train(folder, model, *overrides, rows):
    config = project.make(folder, model, rows=rows)
    (folder / "flow.py").write_text(WORKFLOW)
    common = ["workflow.name=flow.py:Logged", "data.eval=", "train.tasks_per_step=1", "train.max_staleness=2"]
    return tidemill.train(config, overrides=[*common, *overrides])


def sampled(folder):
    """Each episode's row, and the oldest version among its tokens."""
    return [tuple(map(int, line.split())) for line in (folder / "sampled").read_text().splitlines()]


def assert_each_task_once_within_the_bound(run, folder):
    ledger, versions = lines(run.folder / "ledger.jsonl"), dict(sampled(folder))
    assert [(each["task"], each["outcome"]) for each in ledger] == [
        (f"train/{n}", "trained") for n in range(len(ledger))
    ]
    ages = [each["step"] - 1 - versions[each["row"]] for each in ledger]
    assert ages == [line["train/max_staleness"] for line in run.metrics] and max(ages) == 2


@pytest.mark.slow
def test_a_resume_runs_the_slow_tasks_that_were_in_flight(tmp_path, model_folder, monkeypatch):
    slow = [row_at(number, 8, 0)[1] for number in (2, 3)]
    holds = [tmp_path / f"hold-{row}" for row in slow]
    for hold in holds:
        hold.touch()
    checkpoint = Loop._checkpoint

    async def crash(loop):
        await checkpoint(loop)
        while not set(slow) <= set(dict(sampled(tmp_path))):
            await asyncio.sleep(0.02)
        raise Crash

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Loop, "_checkpoint", crash)
        train(tmp_path, model_folder, "train.steps=8", rows=8)
    for hold in holds:
        hold.unlink()

    run = train(tmp_path, model_folder, "train.steps=8", rows=8)
    assert_each_task_once_within_the_bound(run, tmp_path)
    assert sorted(row for row, _ in sampled(tmp_path)) == sorted([*range(8), *slow])


@pytest.mark.slow
def test_a_resume_at_version_100_keeps_the_bound(tmp_path, model_folder):
    options = ["train.checkpoint_every=0", "rollout.max_new_tokens=2"]
    train(tmp_path, model_folder, *options, "train.steps=100", rows=110)
    run = train(tmp_path, model_folder, *options, "train.steps=110", "engine.replicas=1", rows=110)
    assert_each_task_once_within_the_bound(run, tmp_path)
    assert min(version for _, version in sampled(tmp_path)[100:]) == 100


@pytest.mark.slow
def test_tasks_do_not_fail_for_the_time_that_their_engine_spends_training(tmp_path, model_folder):
    (tmp_path / "slow.py").write_text("import time\ndef loss(batch):\n    time.sleep(4)\n    return -batch.logprobs\n")
    (tmp_path / "late.py").write_text(
        WORKFLOW.replace("answers = await", "await asyncio.sleep(int(row) / 2)\n        answers = await")
    )
    options = ["workflow.name=late.py:Logged", "train.loss=slow.py:loss", "train.steps=3", "train.seed=0"]
    run = train(tmp_path, model_folder, *options, "scheduler.max_timeout=3", "scheduler.max_retry_times=0", rows=3)
    assert {entry["outcome"] for entry in lines(run.folder / "ledger.jsonl")} == {"trained"}


@pytest.mark.slow
def test_a_token_past_the_bound_is_never_trained_on(tmp_path, model_folder):
    with pytest.raises(tidemill.TidemillError, match=r"versions old at step \d, and train.max_staleness is 2"):
        train(tmp_path, model_folder, "workflow.args={age=2}", "train.steps=8", rows=8)
